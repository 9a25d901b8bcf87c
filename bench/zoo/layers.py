"""Writes convolutional networks as PyTorch exports them for inference, with seeded random weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Image:
    name: str
    channels: int


class Network:
    """A graph from `x` to `y`, with a batch of any size."""

    def __init__(self, channels: int, *sides: int) -> None:
        self.x, self.shape = Image("x", channels), (1, channels, *sides)
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape: int, spread: float = 0.1, mean: float = 0) -> str:
        return self.constant(mean + spread * self.random.standard_normal(shape, np.float32))

    def node(self, operator: str, channels: int, *inputs: Image | str, **attributes: Any) -> Image:
        names = [one if isinstance(one, str) else one.name for one in inputs]
        result = Image(f"v{len(self.nodes)}", channels)
        self.nodes.append(helper.make_node(operator, names, [result.name], result.name, **attributes))
        return result

    def apply(self, operator: str, x: Image, *others: Image | str, **attributes: Any) -> Image:
        return self.node(operator, x.channels, x, *others, **attributes)

    def activate(self, x: Image, activation: str) -> Image:
        if activation == "Relu6":
            return self.apply("Clip", x, self.constant(np.float32(0)), self.constant(np.float32(6)))
        if activation == "Silu":
            return self.apply("Mul", x, self.apply("Sigmoid", x))
        return self.apply(activation, x) if activation else x

    def conv(
        self,
        x: Image,
        channels: int,
        side: int = 1,
        stride: int = 1,
        then: str = "Relu",
        groups: int = 1,
        dilation: int = 1,
    ) -> Image:
        """With its batch norm folded in, and weights that keep the activations' size."""
        depth = x.channels // groups
        weight = self.weight(channels, depth, side, side, spread=math.sqrt(1.5 / (depth * side * side)))
        window = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "dilations": [dilation] * 2}
        pads = [side // 2 * dilation] * 4
        return self.activate(
            self.node("Conv", channels, x, weight, self.weight(channels), group=groups, pads=pads, **window),
            then,
        )

    def upsample(self, x: Image, channels: int) -> Image:
        weight = self.weight(x.channels, channels, 2, 2, spread=x.channels**-0.5)
        return self.node("ConvTranspose", channels, x, weight, self.weight(channels), strides=[2, 2])

    def resize(self, x: Image, scale: int, mode: str) -> Image:
        return self.apply(
            "Resize", x, "", self.constant(np.array([1, 1, scale, scale], np.float32)), mode=mode
        )

    def batch_norm(self, x: Image) -> Image:
        return self.apply(
            "BatchNormalization", x, *(self.weight(x.channels, mean=mean) for mean in (1, 0, 0, 1))
        )

    def pool(self, x: Image, side: int, stride: int = 2, operator: str = "MaxPool") -> Image:
        return self.apply(
            operator, x, kernel_shape=[side] * 2, strides=[stride] * 2, pads=[(side - 1) // 2] * 4
        )

    def concat(self, *parts: Image) -> Image:
        return self.node("Concat", sum(part.channels for part in parts), *parts, axis=1)

    def halves(self, x: Image) -> tuple[Image, Image]:
        half = x.channels // 2
        first, second = (
            self.node("Slice", half, x, *(self.constant([n]) for n in (at, at + half, 1))) for at in (0, half)
        )
        return first, second

    def reshape(self, x: Image, *shape: int) -> Image:
        return self.apply("Reshape", x, self.constant(shape))

    def dense(self, x: Image, channels: int) -> Image:
        weight = self.weight(channels, x.channels, spread=x.channels**-0.5)
        return self.node("Gemm", channels, x, weight, self.weight(channels), transB=1)

    def features(self, x: Image) -> Image:
        return self.apply("Flatten", self.apply("GlobalAveragePool", x))

    def model(self, y: Image) -> onnx.ModelProto:
        nodes = [*self.nodes, helper.make_node("Identity", [y.name], ["y"])]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *self.shape[1:]])
        graph = helper.make_graph(
            nodes, "network", [x], [helper.make_empty_tensor_value_info("y")], self.constants
        )
        return onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        )
