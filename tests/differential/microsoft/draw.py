"""The random choices from which a generator makes a model of one node, and the table of generators."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

GENERATORS = {}


@dataclass
class Fed:
    """An input of the model, with names for its first axes. Any other operand is usually a constant."""

    array: np.ndarray
    symbols: tuple = ()


@dataclass
class Trial:
    model: onnx.ModelProto
    inputs: dict
    # From all the outputs, the parts that the operator defines.
    specified: Callable


class Draw:
    def __init__(self, operator, seed):
        self.operator, self.random = operator, np.random.default_rng([seed, *operator.encode()])

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def size(self, least=1, most=5):
        return int(self.random.integers(least, most + 1))

    def shape(self, least_rank=1, most_rank=4):
        return [self.size() for _ in range(self.size(least_rank, most_rank))]

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.random.standard_normal(shape) * scale, np.float32)

    def integers(self, least, most, *shape, dtype=np.int32):
        return np.asarray(self.random.integers(least, most + 1, shape), dtype)

    def codes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def weight_codes(self, dtype, *shape):
        """Of 7 bits, since without VNNI ONNX Runtime's sums of two products saturate."""
        return self.codes(dtype, *shape) // dtype(2)

    def scale(self, *shape, around=0.02):
        return np.asarray(self.random.uniform(around / 2, around * 2, shape), np.float32)

    def trial(self, operands, attributes=None, outputs=1, specified=list):
        """None stands for an omitted operand or attribute."""
        has_symbols, feeds_all = self.chance(), self.chance(0.15)
        while operands[-1] is None:
            operands = operands[:-1]
        graph, inputs = onnx.GraphProto(name=self.operator), {}
        names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
        for name, operand in zip(names, operands):
            if not isinstance(operand, Fed) and name and not feeds_all:
                graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
            elif name:
                fed = operand if isinstance(operand, Fed) else Fed(np.asarray(operand))
                symbols = dict(enumerate(fed.symbols if has_symbols else ()))
                shape = [symbols.get(axis) or size for axis, size in enumerate(fed.array.shape)]
                element = helper.np_dtype_to_tensor_dtype(fed.array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, element, shape))
                inputs[name] = fed.array
        results = [f"y{i}" for i in range(outputs)]
        graph.node.append(
            helper.make_node(
                self.operator, names, results, "node", domain="com.microsoft", **attributes or {}
            )
        )
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return Trial(helper.make_model(graph, ir_version=10, opset_imports=opsets), inputs, specified)


def generates(*operators):
    def register(function):
        GENERATORS.update(dict.fromkeys(operators, function))
        return function

    return register


def batch_of(array):
    return Fed(array, ("batch",))


def sequences(array, length="length"):
    return Fed(array, ("batch", length))
