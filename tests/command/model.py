"""A small model made from arrays, and the command's verbs on it."""

import json

import onnx
from onnx import helper, numpy_helper

OPSETS = {"": 25, "ai.tilefuse": 1, "com.microsoft": 1, "npu": 1, "trt": 1}


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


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

    def _input_flags(self, replacements):
        for name, value in {**self.inputs, **replacements}.items():
            tensor = value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(value, name)
            onnx.save_tensor(tensor, self.folder / f"{name}.pb")
            yield from ("-i", f"{name}={name}.pb")

    def run(self, *flags, file="model.onnx", **inputs):
        """Gives the output, or a list if there are several."""
        self.tilefuse("run", file, *self._input_flags(inputs), "-o", ".", "--format", "pb", *flags)
        files = [self.folder / f"output_{position}.pb" for position in range(len(self.outputs))]
        results = [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
        return results if len(results) > 1 else results[0]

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
