from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, Union, runtime_checkable

from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._arrays import to_numbered
from tilefuse._error import Error
from tilefuse._plan import Plan
from tilefuse._repository import is_checkpoint, tokenizer_folder
from tilefuse._samples import Calibration, Source, samples_of


@runtime_checkable
class _Message(Protocol):
    """What is needed of an `onnx.ModelProto`, so that nothing here imports `onnx`."""

    def SerializeToString(self) -> bytes: ...


Model = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, _Message]
# It is told a stage of compiling, and the share of it that is done.
Reporter = Callable[[str, float], None]


def serialized(model: object) -> bytes:
    if isinstance(model, (bytes, bytearray, memoryview)):
        return bytes(model)
    if isinstance(model, _Message):
        return model.SerializeToString()
    problem = f"the model is a {type(model).__name__}, but must be a path, bytes or an onnx.ModelProto"
    raise Error("invalid_argument", problem)


# The options that hold several values, with the compiler's name for one of them.
_LISTS = {
    "dims": "dim",
    "keep_inputs": "keep_input",
    "exclude": "exclude",
    "hints": "hint",
    "shapes": "shape",
}
_MAPPINGS = {"dims": "integers", "hints": "integers", "shapes": "shapes"}


def _shape_text(shape: object) -> str:
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise Error("invalid_argument", f"a shape is {shape!r}, but must be a list of sizes, names and None")
    return ",".join("?" if axis is None else str(axis) for axis in shape)


def _texts(name: str, value: object) -> list[str]:
    """An option's values as the compiler's table of options reads them, which is also what checks them."""
    is_list = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    if name in _LISTS and not (isinstance(value, Mapping) if name in _MAPPINGS else is_list):
        form = f"a mapping of names to {_MAPPINGS[name]}" if name in _MAPPINGS else "a list"
        raise Error("invalid_argument", f"{name} is {value!r}, but must be {form}")
    if isinstance(value, Mapping):
        return [f"{key}={_shape_text(item) if name == 'shapes' else item}" for key, item in value.items()]
    if is_list and isinstance(value, Iterable):
        return list(map(str, value)) if name in _LISTS else ["x".join(map(str, value))]
    if isinstance(value, (bytes, os.PathLike)):
        return [os.fsdecode(value)]
    return [str(value).lower() if isinstance(value, bool) else str(value)]


def text_options(given: Mapping[str, object]) -> list[tuple[str, bytes]]:
    """From the keywords of `compile`, but for those that `numbered_samples` reads."""
    return [
        (_LISTS.get(name, name), os.fsencode(text))
        for name, value in given.items()
        if value is not None and name not in ("calibration", "tokenizer")
        for text in _texts(name, value)
    ]


def numbered_samples(model: Model, given: Mapping[str, Any]) -> list[list[tuple[str, int, NDArray[Any]]]]:
    if given.get("calibration") is None:
        return []
    return [
        [(name, *to_numbered(array, name)) for name, array in sample.items()]
        for sample in samples_of(given["calibration"], model, given.get("tokenizer"))
    ]


def check_keywords(given: Mapping[str, object]) -> None:
    """Raises what `compile` would for one that it lacks."""
    inspect.signature(compile).bind(b"", **given)


def _linked(source: Source, given: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """A checkpoint's graph, and the options that go with it."""
    from tilefuse.checkpoints import Checkpoint, to_onnx

    if given.get("data_folder") is not None:
        raise Error("invalid_argument", "data_folder is for an ONNX model; a checkpoint holds its own data")
    checkpoint = Checkpoint(source, revision=given.get("revision"))
    model, options = to_onnx(checkpoint), {**given, "revision": None, "data_folder": checkpoint.folder}
    if "tokenizer.json" in checkpoint.repository.fetch_text_files() and given.get("tokenizer") is None:
        options["tokenizer"] = checkpoint.folder
    return model, options | ({"paged_kv": True} if given.get("paged_kv") is None else {})


def compile_with(model: Model, given: Mapping[str, Any], progress: Reporter | None = None) -> Plan:
    """`given` has keywords of `compile`."""
    if isinstance(model, (str, os.PathLike)) and is_checkpoint(model):
        model, given = _linked(model, given)
    elif given.get("revision") is not None:
        raise Error("invalid_argument", "a revision is for a name on the hub, and the model is none")
    if given.get("paged_kv") and given.get("tokenizer") is not None:
        given = {**given, "tokenizer_folder": tokenizer_folder(given["tokenizer"])}
    options, samples = text_options(given), numbered_samples(model, given)
    if isinstance(model, (str, os.PathLike)):
        return Plan(_native.compile_file(Path(model), options, samples, progress))
    return Plan(_native.compile_bytes(serialized(model), options, samples, progress))


def unpaged_warning(plan: Plan) -> str | None:
    reason = plan.unpaged_reason
    return reason and f"the model generates only one sequence at a time, since {reason}"


def compile(
    model: Model,
    *,
    revision: str | None = None,
    data_folder: str | os.PathLike[str] | None = None,
    dims: Mapping[str, int] | None = None,
    keep_inputs: Sequence[str] = (),
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    hints: Mapping[str, int] | None = None,
    fuse: bool = True,
    quantize: str | None = None,
    rounding: Literal["calibrated", "nearest"] | None = None,
    calibration: Calibration | None = None,
    tokenizer: Source | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    block_size: int | None = None,
    activations: Literal["float", "int8", "bf16"] | None = None,
    exclude: Sequence[str] = (),
    paged_kv: bool | None = None,
    encoder: str | os.PathLike[str] | None = None,
    kv_type: Literal["float32", "float16", "int8"] | None = None,
    tile: tuple[int, int, int] | None = None,
    split_k: int | None = None,
    tensor_parallel: int = 1,
    comm_turns: int | None = None,
    target: Literal["cpu", "cuda"] = "cpu",
    tf32: bool = False,
    winograd: bool = True,
) -> Plan:
    """Compiles an ONNX model, or a checkpoint: a folder of safetensors, or a name on Hugging Face's hub.

    An ONNX model's external data lies beside its file, or in `data_folder`. For a checkpoint, `revision` is a
    branch, tag or commit, and `paged_kv` is on by default. A paged plan holds the files of its `tokenizer`.

    `calibration` holds typical inputs: mappings of names to arrays, or texts for the `tokenizer`, which by
    default lies beside the model. The other options are the flags of `tilefuse compile`.
    """
    plan = compile_with(model, {**locals(), "model": None})
    if warning := unpaged_warning(plan):
        warnings.warn(warning, stacklevel=2)
    return plan
