"""Writes an ONNX graph node by node. A value is a name, which is also that of its node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Union

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tilefuse.checkpoints._safetensors import DTYPES, Array, Tensor

MICROSOFT, TILEFUSE = "com.microsoft", "ai.tilefuse"
OPSETS = {"": 21, MICROSOFT: 1, TILEFUSE: 1}
# transformers' names, with ONNX's operator and its attributes.
ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(["silu", "swish"], ("Silu", {})),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], ("Gelu", {"approximate": "tanh"})),
    "gelu": ("Gelu", {}),
    "relu": ("Relu", {}),
}

# A value, or a constant: a float becomes float32, and integers int64.
Operand = Union[str, float, Sequence[int], Array]


class Graph:
    def __init__(self) -> None:
        self.model = onnx.ModelProto(ir_version=10)
        self.graph = self.model.graph
        self.graph.name = "decoder"
        self.scope = "model"  # It starts the names that `op` makes up.
        self._counts: Counter[str] = Counter()

    def finish(self) -> onnx.ModelProto:
        domains = {node.domain for node in self.graph.node}
        self.model.opset_import.extend(
            helper.make_opsetid(*one) for one in OPSETS.items() if one[0] in domains
        )
        return self.model

    def constant(self, name: str, value: Array) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def external(self, name: str, element: int, shape: Sequence[int], **place: str | int) -> str:
        tensor = self.graph.initializer.add(
            name=name, dims=shape, data_type=element, data_location=TensorProto.EXTERNAL
        )
        for key, entry in place.items():
            tensor.external_data.add(key=key, value=str(entry))
        return name

    def link(self, tensor: Tensor, shape: Sequence[int], element: int | None = None) -> str:
        """Declares the tensor's bytes, where they lie, with this shape and perhaps as another type."""
        element = element or helper.np_dtype_to_tensor_dtype(DTYPES[tensor.dtype])
        place: dict[str, Any] = {
            "location": tensor.file.name,
            "offset": tensor.offset,
            "length": tensor.length,
        }
        return self.external(tensor.name, element, shape, **place)

    def node(self, op: str, name: str, *inputs: Operand, more: Sequence[str] = (), **attributes: Any) -> str:
        """`more` names the outputs after the first. An attribute that is None is left out."""
        names = [self._value(operand) for operand in inputs]
        while not names[-1]:
            names.pop()
        self.graph.node.append(helper.make_node(op, names, [name, *more], name, **attributes))
        return name

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.node(op, self._fresh(op), *inputs, **attributes)

    def reshape(self, x: str, *shape: int) -> str:
        """0 keeps the size of that axis."""
        return self.op("Reshape", x, shape)

    def transpose(self, x: str, *order: int) -> str:
        return self.op("Transpose", x, perm=order)

    def to_float(self, x: str) -> str:
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def slice(self, x: str, start: int, end: int, step: int = 1, axis: int = -1) -> str:
        return self.op("Slice", x, [start], [end], [axis], [step])

    def split(self, x: str, *widths: int) -> list[str]:
        """Along the last axis."""
        return [self.slice(x, end - width, end) for width, end in zip(widths, accumulate(widths))]

    def scaled(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.op("Mul", x, float(factor))

    def activate(self, activation: str, x: str, name: str) -> str:
        op, attributes = ACTIVATIONS[activation]
        if op == "Silu":
            return self.node("Mul", f"{name}.silu", x, self.node("Sigmoid", f"{name}.sigmoid", x))
        return self.node(op, f"{name}.activation", x, **attributes)

    def _fresh(self, kind: str) -> str:
        stem = f"{self.scope}.{kind}"
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"

    def _value(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        value = np.array(operand, np.float32) if isinstance(operand, float) else np.asarray(operand)
        return self.constant(self._fresh("constant"), value)


def batched(name: str, element: int, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element, ["batch_size", *shape])
