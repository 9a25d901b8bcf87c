"""Hands out a checkpoint's tensors to a graph, checks them, and notes which ones are left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilefuse.checkpoints._graph import Graph
from tilefuse.checkpoints._safetensors import FLOATS, Array, Tensor
from tilefuse.checkpoints._settings import invalid, unsupported

Shape = tuple[int, ...]


class Weights:
    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        self.graph, self.tensors = graph, tensors
        self._unused = set(tensors)

    def take(self, name: str, shape: Shape, dtypes: Sequence[str] = FLOATS) -> Tensor:
        if name not in self.tensors:
            raise invalid(f"it has no tensor {name}")
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes:
            raise unsupported(f"its {name} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if tensor.shape != shape:
            problem = f"its {name} has the shape {list(tensor.shape)}"
            raise invalid(f"{problem}, but its config.json calls for {list(shape)}")
        self._unused.discard(name)
        return tensor

    def refuse_unused(self) -> None:
        if self._unused:
            raise unsupported(f"it holds {min(self._unused)!r}, which its config.json has no use for")


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight in the graph, or a stack of them."""

    value: str
    is_by_output: bool = True  # Its last axes are [outputs, inputs], and not the reverse.
    order: Array | None = None  # The order in which it wants its inputs, if that is not theirs.
    factors: Array | None = None  # For a stack, what each expert's results must still be multiplied by.


@dataclass(frozen=True)
class Linear:
    """The tensors of one linear layer, or those of all experts along a first axis.

    A `part` is the end of a tensor's name, such as "weight" or "scales". Shapes are those of one expert.
    """

    weights: Weights
    modules: Sequence[str]
    outputs: int
    inputs: int
    experts: int = 0
    is_fused: bool = False  # Its one module is a parameter that holds all experts.
    is_by_output: bool = True  # As in Matrix, for weights in floats.

    @property
    def graph(self) -> Graph:
        return self.weights.graph

    @property
    def stack(self) -> Shape:
        return (self.experts,) if self.experts else ()

    def name(self, part: str, module: str | None = None) -> str:
        ending = f"_{part}".removeprefix("_weight") if self.is_fused else f".{part}"
        return (module or self.modules[0]) + ending

    def __contains__(self, part: str) -> bool:
        return self.name(part) in self.weights.tensors

    def stored(self, part: str) -> tuple[str, Shape]:
        """Its type and shape."""
        if part not in self:
            raise invalid(f"it has no tensor {self.name(part)}")
        tensor = self.weights.tensors[self.name(part)]
        return tensor.dtype, tensor.shape[self.is_fused :]

    def take(self, part: str, shape: Shape, dtypes: Sequence[str] = FLOATS) -> list[Tensor]:
        shape = self.stack + shape if self.is_fused else shape
        first = self.weights.take(self.name(part), shape, dtypes)
        return [self.weights.take(self.name(part, module), shape, [first.dtype]) for module in self.modules]

    def link(
        self,
        part: str,
        shape: Shape,
        dtypes: Sequence[str] = FLOATS,
        view: Shape | None = None,
        element: int | None = None,
    ) -> str:
        """The graph sees the bytes with the shape `view`, and as the type `element`."""
        tensors, view = self.take(part, shape, dtypes), shape if view is None else view
        if len(tensors) == 1:
            return self.graph.link(tensors[0], self.stack + view, element)
        return self.graph.op(
            "Concat", *(self.graph.link(one, (1, *view), element) for one in tensors), axis=0
        )

    def read(self, part: str, shape: Shape, dtypes: Sequence[str] = FLOATS) -> Array:
        """A copy, for a part that is small."""
        return np.stack([tensor.read() for tensor in self.take(part, shape, dtypes)]).reshape(
            self.stack + shape
        )

    def rearrange(self, x: str, order: Shape, shape: Shape | None = None) -> str:
        """Transposes and then reshapes each expert's part."""
        first = len(self.stack)
        x = self.graph.transpose(x, *range(first), *(axis + first for axis in order))
        return self.graph.reshape(x, *self.stack, *shape) if shape else x

    def in_floats(self) -> Matrix:
        shape = (self.outputs, self.inputs) if self.is_by_output else (self.inputs, self.outputs)
        return Matrix(self.link("weight", shape), self.is_by_output)

    def operand(self, matrix: Matrix) -> str:
        """As MatMul takes it."""
        return self.graph.to_float(
            self.rearrange(matrix.value, (1, 0)) if matrix.is_by_output else matrix.value
        )
