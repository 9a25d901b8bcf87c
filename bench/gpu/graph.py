"""ONNX models with random weights, which are made on the spot, since the kit carries none."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from bench.gpu.library import Array


class Format(NamedTuple):
    codes: Any
    bits: int
    block: tuple[int, int] = (0, 1)  # 0 is the whole axis.
    scales: Any = None  # By default, the type of the values.


FORMATS = {
    "mxfp4": Format(ml_dtypes.float4_e2m1fn, 4, (32, 1), ml_dtypes.float8_e8m0fnu),
    "int4": Format(ml_dtypes.int4, 4, (32, 1)),
    "int8": Format(np.int8, 8),
    "fp8": Format(ml_dtypes.float8_e4m3fn, 8),
    "fp8 128x128": Format(ml_dtypes.float8_e4m3fn, 8, (128, 128), np.float32),
    "fp8 1x128": Format(ml_dtypes.float8_e4m3fn, 8, (1, 128), np.float32),
}


class Weight:
    """Random values of about this deviation, which its name decides. With a format, it must be a matrix."""

    def __init__(
        self, name: str, shape: Sequence[int], dtype: str, deviation: float = 1, format: str | None = None
    ) -> None:
        self.name, self.shape, self.dtype = name, tuple(shape), np.dtype(dtype)
        self.format = FORMATS[format] if format else None
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if not self.format:
            self.stored = (random.standard_normal(shape, np.float32) * deviation).astype(dtype)
            return
        self._table = (
            np.arange(2**self.format.bits, dtype=np.uint8).view(self.format.codes).astype(np.float32)
        )
        # Codes whose mean is not 0 would make a chain of layers grow.
        symmetric = np.flatnonzero(np.isin(-self._table, self._table)).astype(np.uint8)
        self.stored = symmetric[random.integers(0, len(symmetric), shape, np.uint8)]
        blocks = [size // (block or size) for size, block in zip(shape, self.format.block)]
        scales = random.uniform(0.6, 1.2, blocks) * deviation / np.sqrt(np.nanmean(self._table**2))
        self.scales = scales.astype(self.format.scales or dtype)

    @cached_property
    def values(self) -> Array:
        if not self.format:
            return self.stored
        rows, columns = self.scales.shape
        blocks = self._table[self.stored].reshape(rows, self.shape[0] // rows, columns, -1)
        blocks *= self.scales.astype(np.float32)[:, None, :, None]
        return np.reshape(blocks, self.shape)

    def tensors(self) -> list[TensorProto]:
        """The values, or the codes and their scales."""
        if not self.format:
            return [numpy_helper.from_array(self.stored, self.name)]
        codes = self.stored.reshape(-1)
        raw = codes if self.format.bits == 8 else codes[::2] | codes[1::2] << 4
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.format.codes))
        return [
            TensorProto(name=f"{self.name}.codes", data_type=kind, dims=self.shape, raw_data=raw.tobytes()),
            numpy_helper.from_array(self.scales, f"{self.name}.scales"),
        ]


class Graph:
    """A value is its name."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._constants: list[TensorProto] = []
        self._stored: dict[str, list[str]] = {}

    def input(self, name: str, dtype: str, shape: Sequence[int | str]) -> str:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_empty_tensor_value_info(name))

    def nodes(self, count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        """The outputs of one node."""
        outputs = [f"v{len(self._nodes)}_{i}" for i in range(count)]
        self._nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(1, operator, *inputs, **attributes)[0]

    def integers(self, *values: int) -> str:
        return self.node("Constant", value_ints=values)

    def rows(self, value: str, start: int, end: int, axis: int = 0) -> str:
        return self.node("Slice", value, self.integers(start), self.integers(end), self.integers(axis))

    def stored(self, weight: Weight) -> list[str]:
        """The values, or the codes and their scales."""
        if weight.name not in self._stored:
            tensors = weight.tensors()
            self._constants += tensors
            self._stored[weight.name] = [tensor.name for tensor in tensors]
        return self._stored[weight.name]

    def decoded(self, weight: Weight, parts: Sequence[str] = ()) -> str:
        """The values of a weight, or of `parts` that are some of its rows."""
        parts = parts or self.stored(weight)
        if not weight.format:
            return parts[0]
        to = helper.np_dtype_to_tensor_dtype(weight.dtype)
        return self.node("Dequantize", *parts, domain="ai.tilefuse", block=weight.format.block, to=to)

    def serialized(self) -> bytes:
        graph = helper.make_graph(self._nodes, "work", self._inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("ai.tilefuse", 1)]
        return bytes(helper.make_model(graph, ir_version=12, opset_imports=opsets).SerializeToString())
