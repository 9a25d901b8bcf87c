"""How the time and the memory of compiling grow with the graph."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.contenders import Command, Contender, Report, Stage, input_flags
from bench.workloads.floats import save_inputs

# An encoder layer, as an exporter spells it. @ stands for the layer's number, and x for its input.
LAYER = """
    q@ = MatMul(x, wq@)  k@ = MatMul(x, wk@)  v@ = MatMul(x, wv@)
    dims@ = Shape<end = 2>(x)  split@ = Concat<axis = 0>(dims@, heads)
    qs@ = Reshape(q@, split@)  ks@ = Reshape(k@, split@)  vs@ = Reshape(v@, split@)
    qh@ = Transpose<perm = [0, 2, 1, 3]>(qs@)  kh@ = Transpose<perm = [0, 2, 3, 1]>(ks@)
    vh@ = Transpose<perm = [0, 2, 1, 3]>(vs@)
    s@ = MatMul(qh@, kh@)  scaled@ = Mul(s@, half)  masked@ = Add(scaled@, mask)  p@ = Softmax(masked@)
    mixed@ = MatMul(p@, vh@)  turned@ = Transpose<perm = [0, 2, 1, 3]>(mixed@)
    whole@ = Shape(x)  joined@ = Reshape(turned@, whole@)  sum@ = Add(joined@, x)
    mean@ = ReduceMean<axes = [-1]>(sum@)  d@ = Sub(sum@, mean@)  square@ = Mul(d@, d@)
    variance@ = ReduceMean<axes = [-1]>(square@)  safe@ = Add(variance@, half)  root@ = Sqrt(safe@)
    n@ = Div(d@, root@)  u@ = MatMul(n@, wu@)  biased@ = Add(u@, bias@)
    narrow@ = Div(biased@, root_two)  erf@ = Erf(narrow@)  gate@ = Add(erf@, one)  g@ = Mul(biased@, gate@)
    gelu@ = Mul(g@, half)  y@ = Add(gelu@, n@)"""
WIDTH = 16


def encoder_of(node_count: int, file: Path) -> Path:
    layers = range(node_count // LAYER.count("@ = "))
    nodes = "".join(
        LAYER.replace("(x", f"(y{i}").replace(" x)", f" y{i})").replace("@", str(i + 1)) for i in layers
    )
    graph = onnx.parser.parse_graph(f"""
        encoder (float[batch, length, {WIDTH}] y0, float[batch, 1, 1, length] mask) => (y{len(layers)})
        <int64[2] heads = {{2, {WIDTH // 2}}}, float half = {{0.5}}, float one = {{1}},
         float root_two = {{1.41421356}}>
        {{ {nodes} }}""")
    random = np.random.default_rng(0)
    for layer in layers:
        for name in ("wq", "wk", "wv", "wu", "bias"):
            weight = random.standard_normal(WIDTH if name == "bias" else (WIDTH, WIDTH), np.float32)
            graph.initializer.append(numpy_helper.from_array(weight, f"{name}{layer + 1}"))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), file)
    return file


@dataclass(frozen=True)
class Compiling(Contender):
    """Given a model, the command counts compiling it as part of loading."""

    node_count: int

    def set_up(self, stage: Stage) -> Command:
        folder = stage.new_folder()
        inputs = {"y0": np.ones((1, 1, WIDTH), np.float32), "mask": np.zeros((1, 1, 1, 1), np.float32)}
        model = encoder_of(self.node_count, folder / "model.onnx")
        return ["tilefuse", "bench", model, "--json", *input_flags(save_inputs(inputs, folder))]

    def report(self, command: Command, seconds: float) -> Report:
        return super().report(command, 0)
