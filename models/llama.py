"""Writes a checkpoint as a self-contained float32 ONNX decoder, without PyTorch, and prints where it is.

./dev exec python -m models.llama HuggingFaceTB/SmolLM2-135M-Instruct build/smollm
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import tilefuse
from onnx import helper
from tilefuse.checkpoints import Checkpoint, to_onnx
from tilefuse.checkpoints._builder import EMBEDDING, HEAD, Builder
from tilefuse.checkpoints._rotary import Rotary
from tilefuse.checkpoints._safetensors import DTYPES, FLOATS, Array, Tensor
from tilefuse.checkpoints._weights import Linear

DATA_FILE = "model.onnx.data"
# Shape inference cannot read external data, so small constants stay in the model.
LARGEST_INLINE_BYTES = 1024
ALIGNMENT = 64


class Exporter(Builder):
    """Copies the weights, as other runtimes run them best: in float32, transposed, with Q, K and V packed.

    The codes of a quantized checkpoint stay codes, which only tilefuse can run.
    """

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        super().__init__(checkpoint)
        self.folder = folder

    def export(self) -> Path:
        to_onnx(self.checkpoint)  # A refusal leaves an earlier export as it is.
        text_files = self.checkpoint.repository.fetch_text_files()
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / "model.onnx"
        path.unlink(missing_ok=True)  # If this export is interrupted, the old graph must not get its weights.
        with (self.folder / DATA_FILE).open("wb") as self.data:
            model = self.build()
        for name in [] if self.folder.samefile(self.checkpoint.folder) else text_files:
            (self.folder / name).unlink(missing_ok=True)  # It may be a link into the hub's cache.
            shutil.copyfile(self.checkpoint.folder / name, self.folder / name)
        onnx.save(model, path)
        return path

    def write(self, name: str, element: int, shape: Sequence[int], chunks: Iterable[bytes]) -> str:
        self.data.write(bytes(-self.data.tell() % ALIGNMENT))
        offset = self.data.tell()
        self.data.writelines(chunks)
        length = self.data.tell() - offset
        return self.external(name, element, shape, location=DATA_FILE, offset=offset, length=length)

    def constant(self, name: str, value: Array) -> str:
        if value.nbytes <= LARGEST_INLINE_BYTES:
            return super().constant(name, value)
        return self.write(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, [value.tobytes()])

    def link(self, tensor: Tensor, shape: Sequence[int], element: int | None = None) -> str:
        if tensor.dtype in FLOATS:
            return self.constant(tensor.name, tensor.read().astype(np.float32).reshape(shape))
        element = element or helper.np_dtype_to_tensor_dtype(DTYPES[tensor.dtype])
        return self.write(tensor.name, element, shape, tensor.chunks())

    def to_float(self, x: str) -> str:
        return x

    def rotary_tables(self, rotary: Rotary, *names: str) -> list[str]:
        positions, is_long = rotary.table(self.decoder.positions)
        frequencies = rotary.frequencies
        if rotary.long_frequencies is not None:
            frequencies = np.stack([frequencies, rotary.long_frequencies])[is_long]
        angles = positions.astype(np.float32)[:, None] * frequencies
        tables = (function(angles) * np.float32(rotary.gain) for function in (np.cos, np.sin))
        return list(map(self.constant, names, tables))

    def embedding(self) -> str:
        if self.checkpoint.quantization:
            return super().embedding()
        table = self.constant(EMBEDDING, self.checkpoint[EMBEDDING])
        return self.node("Gather", "model.embed_tokens", table, "input_ids")

    def head(self, x: str) -> str:
        if self.checkpoint.quantization or not self.decoder.is_tied:
            return super().head(x)
        return self.node("MatMul", "lm_head", x, self.node("Transpose", HEAD, EMBEDDING, perm=[1, 0]))

    def multiply(self, name: str, x: str, linear: Linear) -> str:
        if self.checkpoint.quantization:
            return super().multiply(name, x, linear)
        return self.product(name, x, self.checkpoint[f"{name}.weight"])

    def product(self, name: str, x: str, matrix: Array) -> str:
        """`matrix` has a row for each output."""
        return self.node("MatMul", name, x, self.constant(f"{name}.weight", matrix.T))

    def qkv(self, name: str, x: str, widths: Sequence[int], has_bias: bool, may_pack: bool) -> list[str]:
        if self.checkpoint.quantization or not may_pack:
            return super().qkv(name, x, widths, has_bias, may_pack)

        def packed(kind: str) -> Array:
            return np.concatenate([self.checkpoint[f"{name}.{part}_proj.{kind}"] for part in "qkv"])

        y = self.product(f"{name}.qkv_proj", x, packed("weight"))
        return [self.plus_bias(f"{name}.qkv_proj", y, packed("bias")) if has_bias else y, "", ""]


def export(repository: str | os.PathLike[str], folder: Path, revision: str | None = None) -> Path:
    return Exporter(Checkpoint(repository, revision=revision), folder).export()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repository", help="a name on Hugging Face, or a folder with such a checkpoint")
    parser.add_argument("folder", type=Path, help="for model.onnx, its data and the tokenizer's files")
    parser.add_argument("--revision", help="a branch, tag or commit on Hugging Face")
    arguments = parser.parse_args()
    try:
        print(export(arguments.repository, arguments.folder, arguments.revision))
    except (tilefuse.Error, OSError) as error:
        sys.exit(f"cannot export {arguments.repository}: {error}")


if __name__ == "__main__":
    main()
