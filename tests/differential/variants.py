"""ONNX's node tests as cases, and random variants of those that have one node.

A variant has other sizes, values, types, attributes or another opset. Many are not valid ONNX, which is the
point: a runtime may accept them all the same.
"""

import functools
from collections import defaultdict

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from tests.differential.builder import Case
from tests.differential.vendor_cases import vendor_cases
from tools import onnx_suite

SIZES = [0, 1, 1, 2, 3, 4, 5, 6, 8, 17]
TYPES = ["float", "float16", "double", "int8", "uint8", "int32", "int64", "uint64", "bool"]


def node_test(folder):
    """None unless it takes and gives only tensors of NumPy's own numeric types."""
    model = onnx.load(folder / "model.onnx")
    if not all(value.type.HasField("tensor_type") for value in [*model.graph.input, *model.graph.output]):
        return None
    inputs = {
        value.name: numpy_helper.to_array(onnx.load_tensor(folder / f"test_data_set_0/input_{position}.pb"))
        for position, value in enumerate(model.graph.input)
    }
    return (
        Case(model, inputs)
        if all(array.dtype.isbuiltin == 1 and array.dtype != object for array in inputs.values())
        else None
    )


@functools.cache
def node_tests():
    cases = (node_test(folder) for folder in sorted((onnx_suite.DATA / "node").glob("test_*")))
    return [case for case in cases if case]


@functools.cache
def cases_by_operator():
    groups = defaultdict(list)
    for case in [*node_tests(), *vendor_cases()]:
        if len(case.model.graph.node) == 1:
            node = case.model.graph.node[0]
            groups[f"{node.domain}.{node.op_type}".lstrip(".")].append(case)
    return dict(groups)


def declared(model, inputs, constants=(), is_symbolic=False):
    """The model's nodes as a case with these inputs, of which those in `constants` become initializers."""
    case = Case(onnx.ModelProto(), {name: array for name, array in inputs.items() if name not in constants})
    case.model.CopyFrom(model)
    graph = case.model.graph
    del graph.input[:], graph.value_info[:]
    graph.initializer.extend(numpy_helper.from_array(inputs[name], name) for name in constants)
    for name, array in case.inputs.items():
        # A list of sizes or axes keeps its length, or no rank would be known.
        is_list = array.dtype.kind == "i" and array.ndim == 1
        shape = ["n"] * array.ndim if is_symbolic and not is_list else array.shape
        graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
        )
    for output in graph.output:
        output.ClearField("type")
    return case


class Mutator:
    def __init__(self, operator, seed):
        self.random = np.random.default_rng([seed, *operator.encode()])
        self.relatives = cases_by_operator()[operator]
        original = self.pick(*self.relatives)
        self.model, self.inputs = onnx.ModelProto(), dict(original.inputs)
        self.model.CopyFrom(original.model)
        [self.node] = self.model.graph.node
        self.schemas = [
            schema
            for schema in all_schemas()
            if (schema.domain, schema.name) == (self.node.domain, self.node.op_type)
        ]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def resize(self):
        """Gives all the axes of one size another."""
        sizes = [size for array in self.inputs.values() for size in array.shape]
        old, new = self.pick(*sizes or [0]), self.pick(*SIZES)
        for name, array in self.inputs.items():
            if old in array.shape and (array.ndim > 1 or array.dtype.kind == "f" or self.pick(True, False)):
                self.inputs[name] = np.resize(array, [new if size == old else size for size in array.shape])

    def floats(self, array):
        normal = self.random.standard_normal(array.shape)
        special = self.pick(np.nan, np.inf, -np.inf, 0)
        sprinkled = np.where(self.random.random(array.shape) < 0.2, special, array)
        scaled = array * self.pick(0, 0.3, 0.6, 1.1, 1.5, 2)
        return self.pick(normal, normal * 30, np.round(normal * 3) / 2, scaled, sprinkled)

    def integers(self, array):
        limits = np.iinfo(array.dtype)
        small = self.random.integers(self.pick(-3, 0), 6, array.shape).astype(array.dtype)
        special = array.dtype.type(
            self.pick(0, limits.max, limits.min, -1 & limits.max if limits.min == 0 else -1)
        )
        is_chosen = self.random.random(array.shape) < 0.5
        return self.pick(small, np.where(is_chosen, small, array), np.where(is_chosen, special, array))

    def revalue(self):
        name = self.pick(*self.inputs)
        array = self.inputs[name]
        draw = {"f": self.floats, "b": lambda _: self.random.random(array.shape) < 0.5}
        self.inputs[name] = np.asarray(draw.get(array.dtype.kind, self.integers)(array)).astype(array.dtype)

    def retype(self):
        old = self.pick(*self.inputs.values()).dtype
        new = helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, self.pick(*TYPES).upper()))
        self.inputs = {
            name: array.astype(new) if array.dtype == old else array for name, array in self.inputs.items()
        }

    def set_attribute(self, attribute):
        others = [one for one in self.node.attribute if one.name != attribute.name]
        del self.node.attribute[:]
        self.node.attribute.extend([*others, attribute])

    def borrow_attribute(self):
        if known := [one for case in self.relatives for one in case.model.graph.node[0].attribute]:
            self.set_attribute(self.pick(*known))

    def change_attribute(self):
        kinds = {name: int(one.type) for schema in self.schemas for name, one in schema.attributes.items()}
        present = {one.name: one for one in self.node.attribute}
        kinds |= {name: one.type for name, one in present.items()}
        name = self.pick(*sorted(kinds) or [None])
        if kinds.get(name) == AttributeProto.INT:
            self.set_attribute(helper.make_attribute(name, self.pick(-1, 0, 1, 1, 2, 3)))
        elif kinds.get(name) == AttributeProto.FLOAT:
            self.set_attribute(helper.make_attribute(name, self.pick(-0.5, 0.0, 0.25, 2.0)))
        elif kinds.get(name) == AttributeProto.INTS:
            spatial = max(next(iter(self.inputs.values())).ndim - 2, 1) * (2 if name == "pads" else 1)
            count = len(present[name].ints) if name in present else spatial
            self.set_attribute(
                helper.make_attribute(
                    name, self.random.integers(0, 4, count).tolist(), attr_type=AttributeProto.INTS
                )
            )

    def change_opset(self):
        if self.schemas and not self.node.domain:
            self.model.opset_import[0].version = max(self.pick(*self.schemas).since_version, 7)

    def omit_output(self):
        outputs = self.model.graph.output
        if len(outputs) > 1:
            omitted = outputs.pop(self.random.integers(len(outputs))).name
            self.node.output[list(self.node.output).index(omitted)] = ""

    def case(self):
        changes = [self.borrow_attribute, self.change_opset, self.omit_output]
        if self.inputs:
            changes += [self.resize, self.revalue, self.revalue, self.change_attribute] * 2 + [self.retype]
        with np.errstate(all="ignore"):
            for _ in range(self.pick(1, 2, 3, 4)):
                self.pick(*changes)()
        constants = self.pick([], list(self.inputs)[1:])
        return declared(self.model, self.inputs, constants, is_symbolic=self.pick(True, False))


@functools.cache
def all_schemas():
    return sorted(onnx.defs.get_all_schemas_with_history(), key=lambda one: one.since_version)


def variant(operator, seed):
    return Mutator(operator, seed).case()
