"""Chains of square layers, y = leaky_relu(x · w + b), as ONNX models and as numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bench.gpu.library import Array

# The layers take turns on this many weights, so that large ones come from memory and not from the L2 cache.
WEIGHTS = 4
TABLE_ROWS = 256
# Below 1, so that a long chain neither overflows nor, with its bias, dies away.
GAIN = 0.8


class Format(NamedTuple):
    codes: Any
    bits: int
    block: int | None = None
    scales: Any = None  # By default, the type of the activations.


FORMATS = {
    "mxfp4": Format(ml_dtypes.float4_e2m1fn, 4, 32, ml_dtypes.float8_e8m0fnu),
    "int4": Format(ml_dtypes.int4, 4, 32),
    "int8": Format(np.int8, 8),
    "fp8": Format(ml_dtypes.float8_e4m3fn, 8),
}


@dataclass(frozen=True)
class Layer:
    size: int
    activations: str
    format: str | None = None
    slope: float = 1.0


class Chain:
    """Its input picks rows of a table, and its output is the first row, so that little crosses the bus."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self._random = layer, np.random.default_rng(0)
        self.table = self._normal(TABLE_ROWS, layer.size)
        self.bias = self._normal(layer.size)
        self._constants = [
            numpy_helper.from_array(self.table, "table"),
            numpy_helper.from_array(self.bias, "b"),
        ]
        self._constants += [
            numpy_helper.from_array(np.array([i]), name) for i, name in enumerate(["zero", "one"])
        ]
        self._nodes = [helper.make_node("Gather", ["table", "rows"], ["x0"])]
        self.weights = [self._add_weight(f"w{i}") for i in range(WEIGHTS)]

    def _normal(self, *shape: int, deviation: float = 1) -> Array:
        return (self._random.standard_normal(shape, np.float32) * deviation).astype(self.layer.activations)

    def _add_weight(self, name: str) -> Array:
        size = self.layer.size
        if not self.layer.format:
            weight = self._normal(size, size, deviation=GAIN / size**0.5)
            self._constants.append(numpy_helper.from_array(weight, name))
            return weight
        kind = FORMATS[self.layer.format]
        values = np.arange(2**kind.bits, dtype=np.uint8).view(kind.codes).astype(np.float32)
        # Codes whose mean is not 0 would make the chain grow.
        symmetric = np.flatnonzero(np.isin(-values, values)).astype(np.uint8)
        codes = symmetric[self._random.integers(0, len(symmetric), size * size, np.uint8)]
        raw = codes if kind.bits == 8 else codes[::2] | codes[1::2] << 4
        block = kind.block or size
        spread = self._random.uniform(0.6, 1.2, (size // block, 1, size))
        scales = (spread * GAIN / np.sqrt(size * np.nanmean(values**2))).astype(
            kind.scales or self.layer.activations
        )
        onnx_type = helper.np_dtype_to_tensor_dtype
        self._constants += [
            TensorProto(
                name=f"{name}_codes",
                data_type=onnx_type(np.dtype(kind.codes)),
                dims=[size, size],
                raw_data=raw.tobytes(),
            ),
            numpy_helper.from_array(scales[:, 0], f"{name}_scales"),
        ]
        parts, to = [f"{name}_codes", f"{name}_scales"], onnx_type(self.table.dtype)
        self._nodes.append(
            helper.make_node("DequantizeLinear", parts, [name], axis=0, block_size=block, output_dtype=to)
        )
        decoded: Array = values[codes].reshape(-1, block, size) * scales.astype(np.float32)
        return decoded.reshape(size, size)

    def model(self, length: int) -> bytes:
        nodes = list(self._nodes)
        for i in range(length):
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i % WEIGHTS}"], [f"p{i}"]))
            nodes.append(helper.make_node("Add", [f"p{i}", "b"], [f"s{i}"]))
            if self.layer.slope == 1:
                nodes.append(helper.make_node("Identity", [f"s{i}"], [f"x{i + 1}"]))
            else:
                nodes.append(helper.make_node("LeakyRelu", [f"s{i}"], [f"x{i + 1}"], alpha=self.layer.slope))
        nodes.append(helper.make_node("Slice", [f"x{length}", "zero", "one"], ["y"]))
        rows = helper.make_tensor_value_info("rows", TensorProto.INT64, ["m"])
        graph = helper.make_graph(
            nodes, "chain", [rows], [helper.make_empty_tensor_value_info("y")], self._constants
        )
        model = helper.make_model(graph, ir_version=12, opset_imports=[helper.make_opsetid("", 24)])
        return bytes(model.SerializeToString())

    def first_row_after(self, length: int) -> Array:
        x = self.table[:1].astype(np.float32)
        for i in range(length):
            x = x @ self.weights[i % WEIGHTS].astype(np.float32) + self.bias
            x = np.where(x < 0, x * self.layer.slope, x)
        return x
