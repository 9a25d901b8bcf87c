"""What the blocks of a decoder share: linear layers, norms, states and positions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from onnx import TensorProto

from tilefuse.checkpoints._checkpoint import Checkpoint
from tilefuse.checkpoints._graph import Graph, Operand, batched
from tilefuse.checkpoints._rotary import Rotary
from tilefuse.checkpoints._safetensors import Array
from tilefuse.checkpoints._weights import Linear, Matrix, Weights

RMS_NORM = "SimplifiedLayerNormalization"


class Layers(Graph):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint, self.decoder = checkpoint, checkpoint.decoder
        self.weights = Weights(self, checkpoint.tensors)
        self._rotations: dict[Rotary, list[str]] = {}

    def small(self, name: str, *shape: int) -> Array:
        """A copy of a small tensor, in float32."""
        self.weights.take(name, shape)
        return self.checkpoint[name]

    def matrix(self, linear: Linear) -> Matrix:
        quantization = self.checkpoint.quantization
        return (quantization and quantization.read(linear)) or linear.in_floats()

    def linear(self, name: str, x: str, outputs: int, inputs: int, has_bias: bool = False) -> str:
        linear = Linear(self.weights, [name], outputs, inputs)
        y = self.multiply(name, x, linear)
        # GPTQ's tools have given every layer a bias, mostly of zeros.
        if "qweight" in linear and "bias" in linear and not has_bias:
            has_bias = bool(self.small(f"{name}.bias", outputs).any())
        return self.plus_bias(name, y, self.small(f"{name}.bias", outputs)) if has_bias else y

    def multiply(self, name: str, x: str, linear: Linear) -> str:
        matrix = self.matrix(linear)
        if matrix.order is not None:
            x = self.op("Gather", x, matrix.order, axis=-1)
        return self.node("MatMul", name, x, linear.operand(matrix))

    def plus_bias(self, name: str, x: str, bias: Array) -> str:
        return self.node("Add", f"{name}.biased", x, self.constant(f"{name}.bias", bias))

    def qkv(self, name: str, x: str, widths: Sequence[int], has_bias: bool, may_pack: bool) -> list[str]:
        """With `may_pack`, all three may come side by side as the first, and the other two be empty."""
        return [
            self.linear(f"{name}.{part}_proj", x, width, self.decoder.width, has_bias)
            for part, width in zip("qkv", widths)
        ]

    def norm_weight(self, name: str, width: int) -> str:
        weight = self.small(f"{name}.weight", width) + np.float32(self.decoder.norm_offset)
        return self.constant(f"{name}.weight", weight)

    def normalize(self, name: str, x: str, weight: Operand, epsilon: float) -> str:
        return self.node(RMS_NORM, name, x, weight, epsilon=epsilon, axis=-1, stash_type=1)

    def norm(self, name: str, x: str, width: int) -> str:
        return self.normalize(name, x, self.norm_weight(name, width), self.decoder.epsilon)

    def state(self, layer: int, kind: str, *shape: int | None) -> tuple[str, str]:
        """Declares a past and its present. None stands for the axis that grows."""
        names = f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"
        sides = (self.graph.input, "past_sequence_length"), (self.graph.output, "total_sequence_length")
        for name, (side, length) in zip(names, sides):
            side.append(
                batched(name, TensorProto.FLOAT, *(length if size is None else size for size in shape))
            )
        return names

    @cached_property
    def total_length(self) -> str:
        shape = self.node("Shape", "mask.shape", "attention_mask")
        return self.node("Gather", "mask.total", shape, self.constant("axis", np.array(1)))

    @cached_property
    def lengths(self) -> list[str]:
        """The last position of each sequence, and the length of the longest."""
        ones = self.constant("ones", np.array([1]))
        count = self.node("ReduceSum", "mask.count", "attention_mask", ones, keepdims=0)
        values = self.node("Sub", "mask.last", count, ones), self.total_length
        return [self.node("Cast", f"{value}.int32", value, to=TensorProto.INT32) for value in values]

    def rotation(self, rotary: Rotary) -> list[str]:
        """GroupQueryAttention's cosines, sines and position_ids."""
        if rotary not in self._rotations:
            suffix = f"_{len(self._rotations)}" if self._rotations else ""
            tables = self.rotary_tables(rotary, f"cos_cache{suffix}", f"sin_cache{suffix}")
            self._rotations[rotary] = [*tables, self._longrope_rows(rotary.switch) if rotary.switch else ""]
        return self._rotations[rotary]

    def rotary_tables(self, rotary: Rotary, *names: str) -> list[str]:
        """As a formula, so that the compiler can leave a long context's table out of the plan."""
        positions, is_long = rotary.table(self.decoder.positions)
        frequencies: Operand = rotary.frequencies
        if rotary.long_frequencies is not None:
            frequencies = self.op("Gather", np.stack([rotary.frequencies, rotary.long_frequencies]), is_long)
        angles = self.op("Mul", positions.astype(np.float32)[:, None], frequencies)
        return [
            self.scaled(self.node(op, name, angles), rotary.gain) for op, name in zip(("Cos", "Sin"), names)
        ]

    def _longrope_rows(self, switch: int) -> str:
        """The rows of the new tokens: past the short ones, once the sequence is longer than those."""
        positions = self.op("Sub", self.op("CumSum", "attention_mask", 1), 1)
        added, total = (self.op("Shape", name, start=1) for name in ("input_ids", "attention_mask"))
        positions = self.op("Slice", positions, self.op("Sub", total, added), total, [1])
        is_long = self.op("Cast", self.op("Greater", self.total_length, switch), to=TensorProto.INT64)
        return self.op("Add", positions, self.op("Mul", is_long, switch))
