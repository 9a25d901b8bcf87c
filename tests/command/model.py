"""A small model made from arrays, and the command's verbs on it."""

import json
import shutil

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSETS = {"": 25, "ai.tilefuse": 1, "com.microsoft": 1, "example": 1, "npu": 1, "trt": 1}


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


def assert_same_bits(actual, expected):
    """Of two arrays, or of two lists of them. It tells the zeros apart, and one NaN from another."""
    if not isinstance(expected, list):
        actual, expected = [actual], [expected]
    for position, (one, other) in enumerate(zip(actual, expected, strict=True)):
        assert (one.dtype, one.shape) == (other.dtype, other.shape), f"output {position}"
        bits = f"u{one.itemsize}"
        np.testing.assert_array_equal(one.view(bits), other.view(bits), f"output {position}")


def assert_within(actual, expected, share=2e-6):
    """No element may be further off than this share of the largest."""
    assert actual.shape == expected.shape
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max(initial=0))


def collectives(report):
    """The ops of a plan's steps that involve other ranks, in order."""
    return [step["op"] for step in report["steps"] if step["op"].endswith(("AllReduce", "AllGather"))]


class Model:
    """`nodes` is in ONNX's text syntax, and a node without a name takes that of its first output.

    `tensors` are constants, except those that `inputs` names. `shapes` declares an input with symbols.
    """

    def __init__(self, tilefuse, folder, nodes, tensors, inputs="x", outputs="y", shapes=None):
        self.tilefuse, self.folder, self.outputs = tilefuse, folder, outputs.split()
        self.inputs = {name: tensors[name] for name in inputs.split()}
        graph = onnx.parser.parse_graph(f"model () => ({', '.join(self.outputs)}) {{ {nodes} }}")
        for node in graph.node:
            node.name = node.name or node.output[0]
        for name, value in tensors.items():
            if name in self.inputs:
                shape = (shapes or {}).get(name, value.shape)
                graph.input.append(helper.make_tensor_value_info(name, onnx_type(value.dtype), shape))
            else:
                graph.initializer.append(numpy_helper.from_array(value, name))
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        self.proto = helper.make_model(graph, ir_version=13, opset_imports=opsets)
        onnx.save(self.proto, folder / "model.onnx")

    def _save_inputs(self, replacements, suffix=""):
        for name, value in {**self.inputs, **replacements}.items():
            tensor = value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(value, name)
            onnx.save_tensor(tensor, self.folder / f"{name}{suffix}.pb")
            yield name

    def _input_flags(self, replacements):
        for name in self._save_inputs(replacements):
            yield from ("-i", f"{name}={name}.pb")

    def _load_outputs(self, folder):
        files = [self.folder / folder / f"output_{position}.pb" for position in range(len(self.outputs))]
        results = [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
        return results if len(results) > 1 else results[0]

    def run(self, *flags, file="model.onnx", **inputs):
        """Gives the output, or a list if there are several."""
        self.tilefuse("run", file, *self._input_flags(inputs), "-o", ".", "--format", "pb", *flags)
        return self._load_outputs(".")

    def rank_flags(self, feeds):
        """Saves each rank's inputs as NAME.RANK.pb. A feed holds those that differ from the model's own."""
        for rank, feed in enumerate(feeds):
            names = list(self._save_inputs(feed, f".{rank}"))
        return [f"--input={name}={name}.{{rank}}.pb" for name in names]

    def run_ranks(self, launcher, feeds, *flags, file="model.onnx"):
        """Runs a rank for each feed, and gives what `run` would for each."""
        shutil.rmtree(self.folder / "ranks", ignore_errors=True)
        files = [*self.rank_flags(feeds), "-o", "ranks/{rank}", "--format", "pb"]
        launcher(len(feeds), "run", file, *files, *flags)
        return [self._load_outputs(f"ranks/{rank}") for rank in range(len(feeds))]

    def run_together(self, launcher, feeds, *flags, file="model.onnx"):
        """Checks that all ranks end with the same bits, and gives those."""
        first, *others = self.run_ranks(launcher, feeds, *flags, file=file)
        for other in others:
            assert_same_bits(other, first)
        return first

    def run_plan(self, **inputs):
        """Runs what `compile` saved last."""
        return self.run(file="model.plan", **inputs)

    def refusal(self, *flags, status=1, **inputs):
        return self.tilefuse("run", "model.onnx", *self._input_flags(inputs), *flags, status=status).stderr

    def compile(self, *flags):
        """Saves the plan, and gives what the command printed."""
        return self.tilefuse("compile", "model.onnx", "-o", "model.plan", *flags).stdout

    def plan_bytes(self):
        return (self.folder / "model.plan").read_bytes()

    def inspect(self, *flags):
        """Saves the plan, and gives its report."""
        self.compile(*flags)
        return json.loads(self.tilefuse("inspect", "model.plan", "--json", "--verify").stdout)
