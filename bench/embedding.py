"""The contenders that are reached from another program."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper

from bench.contenders import Command, Contender, Runtime, Stage
from bench.workloads.floats import Workload, from_x_to_y


def least_work(folder: Path) -> Workload:
    """So little that only the call's own cost is left."""
    x = np.array([-1, 2, -3, 4], np.float32)
    return from_x_to_y([helper.make_node("Relu", ["x"], ["y"])], {}, x, x.clip(0), {"": 17}, folder)


@dataclass(frozen=True)
class CppCall(Contender):
    runtime: str

    def set_up(self, stage: Stage) -> Command:
        return ["call_probe", self.runtime, stage.workload(least_work).model, stage.threads]


@dataclass(frozen=True)
class PythonCall(Runtime):
    package: str

    def run_command(self, stage: Stage) -> Command:
        return [
            sys.executable,
            "-m",
            "bench.workers.session_worker",
            self.package,
            stage.workload(self.recipe).model,
        ]


class InOnnxRuntime(Runtime):
    def run_command(self, stage: Stage) -> Command:
        return [sys.executable, "-m", "bench.workers.plugin_worker", stage.workload(self.recipe).model]
