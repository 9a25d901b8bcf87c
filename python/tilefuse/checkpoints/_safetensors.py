"""Where each tensor of a checkpoint lies in its safetensors files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilefuse._error import Error
from tilefuse._repository import Repository
from tilefuse.checkpoints._settings import Settings, invalid, parse_json, unsupported

Array = NDArray[Any]

WEIGHTS, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(np.uint8),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
FLOATS = "BF16", "F16", "F32", "F64"
# The format's own limit.
LARGEST_HEADER = 100_000_000
CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int
    length: int

    def read(self) -> Array:
        data = np.fromfile(self.file, np.uint8, self.length, offset=self.offset)
        return data.view(DTYPES[self.dtype]).reshape(self.shape)

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, self.length - start))

    def has_values_of(self, other: Tensor) -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return all(own == theirs for own, theirs in zip(self.chunks(), other.chunks()))


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= 0 for value in values)


def read_header(path: Path) -> Iterator[Tensor]:
    def damaged(problem: str) -> Error:
        return invalid(f"its {path.name} is damaged: {problem}")

    if not path.is_file():
        raise Error("io", f"cannot read {str(path)!r}: it is no file")
    size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(8)
        if prefix == b"version ":
            raise invalid(f"its {path.name} is only a pointer of Git LFS; run `git lfs pull`")
        start = 8 + int.from_bytes(prefix, "little")
        if start > min(size, LARGEST_HEADER):
            raise damaged("its header is longer than the file")
        header = parse_json(f"{path.name}'s header", file.read(start - 8))
    if not isinstance(header, dict):
        raise damaged("its header is not a JSON object")
    header.pop("__metadata__", None)
    spans = []
    for name, entry in header.items():
        fields = entry if isinstance(entry, dict) else {}
        dtype, shape, span = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
        if not (isinstance(dtype, str) and shape is not None and _are_sizes(shape)):
            raise damaged(f"{name!r} has no type and shape")
        if dtype not in DTYPES:
            raise unsupported(f"its tensor {name!r} has the type {dtype!r}")
        length = math.prod(shape) * DTYPES[dtype].itemsize
        if not (span and _are_sizes(span) and span[1:] == [span[0] + length]):
            raise damaged(f"the offsets of {name!r} do not suit its shape")
        if start + span[1] > size:
            raise damaged(f"{name!r} ends after the file does; was the download cut short?")
        spans.append(span)
        yield Tensor(name, dtype, tuple(shape), path, start + span[0], length)
    spans.sort()
    if any(earlier[1] > later[0] for earlier, later in zip(spans, spans[1:])):
        raise damaged("two of its tensors overlap")


def _weight_files(repository: Repository) -> Iterator[Path]:
    """As in transformers, shards count only where there is no single file."""
    if repository.find(ADAPTER):
        raise unsupported(f"it has an adapter, {ADAPTER}, which must be merged first")
    if single := repository.find(WEIGHTS):
        yield single
        return
    if not (index := repository.find(INDEX)):
        if repository.is_offline:
            repository.require(WEIGHTS)
        reason = "Weights in pytorch_model.bin are a pickle, which can run code and is never read"
        raise unsupported(f"it has neither {WEIGHTS} nor {INDEX}. {reason}")
    settings = Settings.load(index)
    shards = settings.take("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise settings.refusal("weight_map", "an object of file names")
    for name in sorted(set(shards.values())):
        if Path(name).name != name or not name.endswith(".safetensors") or not name.isprintable():
            raise invalid(f"its shard {name!r} is not a safetensors file beside {INDEX}")
        yield repository.require(name)


def read_tensors(repository: Repository) -> Iterator[Tensor]:
    """Fetches the files, and reads just their headers."""
    for path in _weight_files(repository):
        try:
            yield from read_header(path)
        except OSError as error:
            raise Error("io", f"cannot read {str(path)!r}: {error.strerror}") from error
