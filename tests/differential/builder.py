"""A random graph under construction. Every value knows its shape, and which of its axes are symbolic."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSETS = {"": 23, "ai.tilefuse": 1}
SIZES = [1, 1, 2, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31]
# Past one tile of registers, one run of a sum, and one chunk of keys.
LONG_SIZES = [67, 131, 263]


@dataclass(frozen=True)
class Axis:
    size: int
    symbol: str | None = None


ONE = Axis(1)


@dataclass(frozen=True)
class Value:
    """The node that gives it has the same name."""

    name: str
    shape: tuple[Axis, ...]

    @property
    def sizes(self):
        return [axis.size for axis in self.shape]

    @property
    def rank(self):
        return len(self.shape)


@dataclass(frozen=True)
class Expectation:
    """Whether the step that does a node's work has `sign` in its op, its attributes or its nodes."""

    node: str
    sign: str
    holds: bool


@dataclass
class Case:
    model: onnx.ModelProto
    inputs: dict
    ranks: int = 1
    expectations: list = field(default_factory=list)


def broadcast(*shapes):
    rank = max(map(len, shapes))
    columns = zip(*((ONE,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
    return tuple(next((axis for axis in column if axis != ONE), ONE) for column in columns)


class Builder:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.graph = onnx.GraphProto(name=f"seed_{seed}")
        self.inputs, self.expectations, self.ranks = {}, [], 1
        self.seed, self.count = seed, 0
        self.dtype = np.float16 if self.chance(0.1) else np.float32
        self.has_symbols, self.has_special_values = self.chance(0.5), self.chance(0.15)
        self.long_axes_left = int(self.chance(0.4))

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def name(self, stem):
        self.count += 1
        return f"{stem}_{self.seed}_{self.count}"

    def axis(self, fixed=False, least=0):
        size = 0 if self.chance(0.015) else self.pick(*SIZES)
        if self.long_axes_left and self.chance(0.3):
            size, self.long_axes_left = self.pick(*LONG_SIZES), 0
        is_symbolic = self.has_symbols and not fixed and self.chance(0.5)
        return Axis(max(size, least), self.name("n") if is_symbolic else None)

    def batch(self, most):
        return tuple(
            Axis(self.pick(1, 2, 3)) if self.chance(0.7) else self.axis()
            for _ in range(self.pick(*range(most + 1)))
        )

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype or self.dtype)
        self.graph.initializer.append(numpy_helper.from_array(array, self.name("c")))
        return Value(self.graph.initializer[-1].name, tuple(map(Axis, array.shape)))

    def integers(self, *numbers):
        return self.constant(numbers, np.int64)

    def normal(self, shape, scale=1.0):
        return np.asarray(self.random.standard_normal([axis.size for axis in shape]) * scale, self.dtype)

    def given(self, array, shape):
        value = Value(self.name("x"), tuple(shape))
        declared = [axis.symbol or axis.size for axis in shape]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.input.append(helper.make_tensor_value_info(value.name, element, declared))
        self.inputs[value.name] = array
        return value

    def input(self, shape, scale=1.0):
        array = self.normal(shape, scale)
        if self.has_special_values and array.size and self.chance(0.5):
            array.flat[self.random.integers(array.size)] = self.pick(np.nan, np.inf, -np.inf)
        return self.given(array, shape)

    def node(self, op, inputs, shape, /, **attributes):
        domain, _, kind = op.rpartition(".")
        name, names = self.name(kind), [value.name for value in inputs]
        self.graph.node.append(helper.make_node(kind, names, [name], name, domain=domain, **attributes))
        return Value(name, tuple(shape))

    def apply(self, op, /, *inputs, **attributes):
        """An elementwise operator. A number stands for a constant, and operands that commute are shuffled."""
        inputs = [value if isinstance(value, Value) else self.constant(value) for value in inputs]
        if op in ("Add", "Mul", "Max") and self.chance(0.5):
            inputs.reverse()
        return self.node(op, inputs, broadcast(*(value.shape for value in inputs)), **attributes)

    def cast(self, x, dtype):
        return self.apply("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x, order):
        return self.node("Transpose", [x], [x.shape[axis] for axis in order], perm=order)

    def swap(self, x):
        return self.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def slice(self, x, axis, start, result, step=1):
        bounds = (start, start + result.size * step, axis, step)
        shape = [*x.shape[:axis], result, *x.shape[axis + 1 :]]
        return self.node("Slice", [x, *map(self.integers, bounds)], shape)

    def matmul(self, a, b):
        return self.node("MatMul", [a, b], (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def mean(self, x, axis):
        shape = list(x.shape)
        shape[axis] = ONE
        return self.node("ReduceMean", [x, self.integers(axis)], shape)

    def output(self, value):
        if value.name not in (output.name for output in self.graph.output):
            self.graph.output.add(name=value.name)

    def expect(self, value, sign, holds):
        self.expectations.append(Expectation(value.name, sign, bool(holds)))

    def case(self):
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        model = helper.make_model(self.graph, ir_version=11, opset_imports=opsets)
        return Case(model, self.inputs, self.ranks, self.expectations)
