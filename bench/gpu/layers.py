"""Runs of equal matmuls, as ONNX models and as numbers.

A model's input picks rows of a table, and its output is the first row, so that little crosses the bus.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bench.gpu.graph import Graph, Weight
from bench.gpu.library import Array

# The layers take turns on this many weights, so that large ones come from memory and not from the L2 cache.
WEIGHTS = 4
TABLE_ROWS = 256
# Below 1, so that a long chain neither overflows nor, with its bias, dies away.
GAIN = 0.8


@dataclass(frozen=True)
class Layer:
    depth: int
    columns: int
    dtype: str
    format: str | None = None
    slope: float = 1.0
    activation_format: str | None = None

    def title(self, rows: int) -> str:
        work = f"{self.format} weights, {self.activation_format or self.dtype}" if self.format else self.dtype
        return f"{work}{' + LeakyRelu' * (self.slope != 1)}, {rows}×{self.columns}×{self.depth}"  # noqa: RUF001


class Layers:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.table = Weight("table", [TABLE_ROWS, layer.depth], layer.dtype, format=layer.activation_format)
        self.bias = Weight("bias", [layer.columns], layer.dtype)
        shape, deviation = [layer.depth, layer.columns], GAIN / layer.depth**0.5
        self.weights = [Weight(f"w{i}", shape, layer.dtype, deviation, layer.format) for i in range(WEIGHTS)]

    def room_for_result(self) -> Array:
        return np.empty((1, self.layer.columns), self.layer.dtype)

    def _product(self, x: Array, number: int) -> Array:
        return x.astype(np.float32) @ self.weights[number % WEIGHTS].values.astype(np.float32, copy=False)


class Chain(Layers):
    """Square layers of which each reads the last: y = leaky_relu(y · w + b)."""

    @staticmethod
    def input(rows: int) -> Array:
        return np.arange(rows) % TABLE_ROWS

    def model(self, length: int) -> bytes:
        graph = Graph()
        y = graph.node("Gather", graph.decoded(self.table), graph.input("rows", "int64", ["m"]))
        for i in range(length):
            product = graph.node("MatMul", y, graph.decoded(self.weights[i % WEIGHTS]))
            y = graph.node("Add", product, graph.decoded(self.bias))
            y = y if self.layer.slope == 1 else graph.node("LeakyRelu", y, alpha=self.layer.slope)
        graph.output("y", graph.rows(y, 0, 1))
        return graph.serialized()

    def first_row_after(self, length: int) -> Array:
        y = self.table.values[:1]
        for i in range(length):
            y = self._product(y, i) + self.bias.values
            y = np.where(y < 0, y * self.layer.slope, y)
        return y


class Sum(Layers):
    """Layers of any shape, of which each adds to the last: y = x[i:] · w + y."""

    @staticmethod
    def input(rows: int, length: int) -> Array:
        return np.arange(rows + length) % TABLE_ROWS

    def model(self, length: int) -> bytes:
        graph = Graph()
        rows = graph.input("rows", "int64", ["m"])
        parts = [graph.node("Gather", part, rows) for part in graph.stored(self.table)]
        y = graph.decoded(self.bias)
        for i in range(length):
            x = graph.decoded(self.table, [graph.rows(part, i, i - length) for part in parts])
            y = graph.node("Add", graph.node("MatMul", x, graph.decoded(self.weights[i % WEIGHTS])), y)
        graph.output("y", graph.rows(y, 0, 1))
        return graph.serialized()

    def first_row_after(self, length: int) -> Array:
        products = [self._product(self.table.values[i : i + 1], i) for i in range(length)]
        return np.asarray(np.sum(products, 0) + self.bias.values)
