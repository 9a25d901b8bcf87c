"""What bounds a row. A probe does only its reading or only its multiplying, so nothing can be faster."""

from __future__ import annotations

import json
import math
import os
import sys
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.contenders import Command, Contender, Report, Stage, build_probe
from bench.workloads.floats import Recipe

# Gives a number of bytes or of multiply-adds.
Amount = Callable[[Stage], float]
LONGEST_SECONDS = 0.2


class Limit(Contender):
    def report(self, command: Command, seconds: float) -> Report:
        return super().report(command, min(seconds, LONGEST_SECONDS))

    @abstractmethod
    def describe_rate(self, report: Report, seconds: float) -> str: ...


@dataclass(frozen=True)
class ReadLimit(Limit):
    size: Amount

    def set_up(self, stage: Stage) -> Command:
        return [stage.shared(read_probe), str(int(self.size(stage))), stage.threads]

    def describe_rate(self, report: Report, seconds: float) -> str:
        return f"{report['bytes'] / seconds / 1e9:.0f} GB/s"


@dataclass(frozen=True)
class MultiplyLimit(Limit):
    count: Amount
    kind: str = "float32"  # Or int8.

    def set_up(self, stage: Stage) -> Command:
        return [stage.shared(peak_probe), self.kind, str(self.count(stage)), stage.threads]

    def describe_rate(self, report: Report, seconds: float) -> str:
        unit = "GFLOP/s" if self.kind == "float32" else "GOP/s"
        return f"{2 * report['multiply_adds'] / seconds / 1e9:.0f} {unit}"


def read_probe(stage: Stage) -> Path:
    return build_probe("read_probe", os.environ.get("CXX", "c++"), stage)


def peak_probe(stage: Stage) -> Path:
    return build_probe("peak_probe", os.environ.get("CXX", "c++"), stage, f"-I{sys.prefix}/include")


@dataclass
class Product:
    """A matmul or a convolution, by the shapes that it had in a run."""

    op: str
    inputs: list[list[int]]
    output: list[int]

    def multiply_adds(self) -> int:
        if self.op == "ConvTranspose":
            return math.prod(self.inputs[0]) * math.prod(self.inputs[1][1:])
        depth = math.prod(self.inputs[1][1:]) if self.op == "Conv" else self.inputs[0][-1]
        return math.prod(self.output) * depth


def products_of(recipe: Recipe, stage: Stage) -> list[Product]:
    import onnxruntime

    workload, options = stage.workload(recipe), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # It would hide the weights' shapes.
    options.enable_profiling, options.profile_file_prefix = True, str(stage.new_folder() / "profile")
    session = onnxruntime.InferenceSession(workload.model, options, ["CPUExecutionProvider"])
    session.run(None, dict(np.load(workload.inputs[0])))
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]

    def shapes(node: Report, side: str) -> list[list[int]]:
        return [shape for typed in node[f"{side}_type_shape"] for shape in typed.values()]

    return [
        Product(node["op_name"], shapes(node, "input"), shapes(node, "output")[0])
        for node in nodes
        if node["op_name"] in ("MatMul", "MatMulNBits", "Gemm", "Conv", "ConvTranspose")
    ]


def multiply_adds(recipe: Recipe, stage: Stage) -> float:
    return sum(product.multiply_adds() for product in products_of(recipe, stage))


def operand_bytes(recipe: Recipe, stage: Stage) -> float:
    """Those of the right operands in float32: the weights, and the keys and values."""
    return sum(4 * math.prod(product.inputs[1]) for product in products_of(recipe, stage))
