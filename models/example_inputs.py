"""Writes seeded inputs for the quantized examples, as FOLDER/EXAMPLE/INPUT.pb.

An example for several ranks gets different inputs for each, as FOLDER/EXAMPLE/RANK/INPUT.pb.

./dev exec python -m models.example_inputs build/demo
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from ml_dtypes import float4_e2m1fn, float8_e8m0fnu
from numpy.typing import NDArray

Array = NDArray[Any]
Pair = tuple[int, int]


@dataclass
class Inputs:
    quantized: dict[str, Array]  # What the model takes.
    decoded: dict[str, Array]  # What those stand for: the matmul's float32 operands, and the bias.

    def expected(self) -> Array:
        result: Array = self.decoded["left"] @ self.decoded["right"] + self.decoded.get("bias", 0)
        return result

    def save(self, folder: Path) -> dict[str, Path]:
        """Writes ONNX tensors, since .npy has no 4-bit or E8M0 type."""
        folder.mkdir(parents=True, exist_ok=True)
        files = {name: folder / f"{name}.pb" for name in self.quantized}
        for name, value in self.quantized.items():
            onnx.save_tensor(onnx.numpy_helper.from_array(value, name), files[name])
        return files


def block_maxima(matrix: Array, block: Pair) -> Array:
    maxima: Array = np.abs(matrix).reshape(len(matrix) // block[0], block[0], -1, block[1]).max(axis=(1, 3))
    return maxima


def spread(scale: Array, block: Pair) -> Array:
    return scale.astype(np.float32).repeat(block[0], axis=0).repeat(block[1], axis=1)


def to_mxfp4(matrix: Array, block: Pair) -> tuple[Array, Array, Array]:
    """Gives the codes, the scales, and the values that they stand for."""
    scale = np.exp2(np.ceil(np.log2(block_maxima(matrix, block) / 6))).astype(float8_e8m0fnu)
    codes = (matrix / spread(scale, block)).astype(float4_e2m1fn)
    return codes, scale, codes.astype(np.float32) * spread(scale, block)


def hifloat8_table() -> tuple[Array, Array]:
    """The codes of zero and of the magnitudes from 2^-7 to 15, and their values, in rising order."""
    values = {0: 0.0}
    # Each run of codes shares an exponent. Those far from 0 leave two bits of mantissa, not three.
    for first, steps, exponents in ((0x08, 8, (0, 1, -1, 2, 3, -2, -3)), (0x50, 4, (-4, -5, -6, -7))):
        magnitudes = np.outer(np.exp2(exponents), 1 + np.arange(steps) / steps)
        for code, magnitude in enumerate(magnitudes.flat, start=first):
            values[code], values[code | 0x80] = magnitude, -magnitude
    codes = sorted(values, key=values.__getitem__)
    return np.array(codes, np.uint8), np.array([values[code] for code in codes], np.float32)


def to_hifloat8(matrix: Array, block: Pair) -> tuple[Array, Array, Array]:
    """Gives the codes, the scales, and the values that they stand for."""
    codes, values = hifloat8_table()
    scale = block_maxima(matrix, block) / np.float32(values[-1])
    nearest = np.searchsorted((values[:-1] + values[1:]) / 2, matrix / spread(scale, block))
    return codes[nearest], scale, values[nearest] * spread(scale, block)


def operands(rows: int, depth: int, columns: int, seed: int = 0) -> tuple[Array, Array]:
    """Normal matrices whose product has elements of order 1."""
    random = np.random.default_rng(seed)
    a = random.standard_normal((rows, depth), np.float32)
    return a, random.standard_normal((depth, columns), np.float32) / np.float32(np.sqrt(depth))


def mxfp4_matmul() -> Inputs:
    left, right = operands(128, 256, 256)
    a, a_scale, left = to_mxfp4(left, (1, 32))
    b, b_scale, right = to_mxfp4(right, (32, 1))
    bias = np.random.default_rng(1).standard_normal(256).astype(np.float16)
    quantized = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale, "bias": bias}
    return Inputs(quantized, {"left": left, "right": right, "bias": bias})


def hifloat8_matmul(seed: int = 0) -> Inputs:
    left, right = operands(128, 512, 256, seed)
    a, a_scale, left = to_hifloat8(left, (128, 128))
    b, b_scale, right = to_hifloat8(right, (128, 128))
    return Inputs({"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale}, {"left": left, "right": right})


def hifloat8_all_reduce() -> list[Inputs]:
    """The inputs of each of 8 ranks."""
    return [hifloat8_matmul(seed=rank) for rank in range(8)]


EXAMPLES: dict[str, Callable[[], Inputs]] = {"mxfp4_matmul": mxfp4_matmul, "hifloat8_matmul": hifloat8_matmul}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, make in EXAMPLES.items():
        make().save(folder / name)
    for rank, inputs in enumerate(hifloat8_all_reduce()):
        inputs.save(folder / "hifloat8_all_reduce" / str(rank))


if __name__ == "__main__":
    main()
