"""A network as an ONNX model."""

from __future__ import annotations

from onnx import numpy_helper

from bench.gpu.graph import Graph, Weight
from bench.gpu.library import Array
from bench.gpu.networks import EPSILON, Network


class OnnxOps(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._rotation: list[str] = []

    def embed(self, table: Weight, ids: str) -> str:
        return self.node("Gather", self.decoded(table), ids)

    def linear(self, x: str, matrix: Weight, bias: Weight | None = None) -> str:
        product = self.node("MatMul", x, self.decoded(matrix))
        return self.add(product, self.decoded(bias)) if bias else product

    def add(self, a: str, b: str) -> str:
        return self.node("Add", a, b)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def gelu(self, x: str) -> str:
        return self.node("Gelu", x)

    def swiglu(self, gate: str, up: str) -> str:
        return self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)

    def layer_norm(self, x: str, gain: Weight, shift: Weight) -> str:
        return self.node("LayerNormalization", x, self.decoded(gain), self.decoded(shift), epsilon=EPSILON)

    def rms_norm(self, x: str, gain: Weight) -> str:
        return self.node("RMSNormalization", x, self.decoded(gain), epsilon=EPSILON)

    def split(self, x: str, sizes: list[int]) -> list[str]:
        return self.nodes(len(sizes), "Split", x, self.integers(*sizes), axis=-1)

    def split_heads(self, x: str, width: int) -> str:
        return self.node(
            "Transpose", self.node("Reshape", x, self.integers(0, 0, -1, width)), perm=[0, 2, 1, 3]
        )

    def merge_heads(self, x: str) -> str:
        return self.node("Reshape", self.node("Transpose", x, perm=[0, 2, 1, 3]), self.integers(0, 0, -1))

    def rotate(self, heads: str, cosines: Array, sines: Array) -> str:
        if not self._rotation:
            tables = [self.node("Constant", value=numpy_helper.from_array(one)) for one in (cosines, sines)]
            self._rotation = [*tables, self.input("position_ids", "int64", ["axis0", "axis1"])]
        return self.node("RotaryEmbedding", heads, *self._rotation)

    def attend(self, q: str, k: str, v: str) -> str:
        return self.node("Attention", q, k, v)

    def attend_with_cache(self, q: str, k: str, v: str, layer: int, kv_heads: int, width: int) -> str:
        names = [f"{layer}.key", f"{layer}.value"]
        shape: list[int | str] = ["axis0", kv_heads, "past", width]
        pasts = [self.input(f"past_key_values.{name}", "float16", shape) for name in names]
        mixed, *presents = self.nodes(3, "Attention", q, k, v, "", *pasts, is_causal=1)
        for name, present in zip(names, presents):
            self.output(f"present.{name}", present)
        return mixed

    def conv(self, x: str, filters: Weight, bias: Weight, stride: int) -> str:
        pads = [filters.shape[-1] // 2] * 4
        return self.node(
            "Conv", x, self.decoded(filters), self.decoded(bias), strides=[stride] * 2, pads=pads
        )

    def max_pool(self, x: str) -> str:
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def mean(self, x: str, axes: list[int]) -> str:
        return self.node("ReduceMean", x, self.integers(*axes), keepdims=0)

    def first_position(self, x: str) -> str:
        return self.rows(x, 0, 1, axis=2)


def model_of(network: Network, input_rank: int) -> bytes:
    """Its input and its output have the names that a decoder's must."""
    ops = OnnxOps()
    ids = ops.input("input_ids", "int64", [f"axis{axis}" for axis in range(input_rank)])
    ops.output("logits", network(ops, ids))
    return ops.serialized()
