"""What can be timed, and how each is set up and checked. Every measurement is a fresh process, so that one
runtime's spinning threads never slow another."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from bench.workers.timing import Array
from bench.workloads.floats import Recipe, Workload
from tools.environment import PEERS
from tools.hosts import Hosts

Command = list[str | Path]
Report = dict[str, Any]
# Gives the bits that a link carries in a second.
Rate = Callable[["Stage"], float]
T = TypeVar("T")


def capture(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def python_program(module: str, packages: Path) -> Command:
    """With those packages ahead of the environment's."""
    path = os.pathsep.join([str(packages), *filter(None, [os.environ.get("PYTHONPATH")])])
    return ["env", f"PYTHONPATH={path}", sys.executable, "-m", module]


def openvino_program(module: str, packages: Path = PEERS) -> Command:
    """OpenVINO is timed on the TBB that it ships with, not on the one that the checkout's Python loads."""
    tbb = packages / "openvino" / "libs" / "libtbb.so.12"
    return ["env", f"LD_PRELOAD={tbb}", *python_program(module, packages)]


def input_flags(inputs: list[str]) -> list[str]:
    return [word for value in inputs for word in ("-i", value)]


class Stage(ExitStack):
    """Holds the files and hosts of the contenders that are measured together, and makes each once."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.scratch = self.enter_context(tempfile.TemporaryDirectory())
        self.threads = str(threads)
        self.workload = lru_cache(None)(self._make_workload)
        self.plan = lru_cache(None)(self._compile)
        self.two_hosts = lru_cache(None)(self._make_two_hosts)
        self._shared: dict[object, object] = {}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def shared(self, make: Callable[[Stage], T]) -> T:
        if make not in self._shared:
            self._shared[make] = make(self)
        return cast(T, self._shared[make])

    def _make_workload(self, recipe: Recipe) -> Workload:
        return recipe(self.new_folder())

    def _compile(self, model: Path, flags: str) -> Path:
        plan = self.new_folder() / "model.plan"
        capture("tilefuse", "compile", model, "-o", plan, *flags.split())
        return plan

    def _make_two_hosts(self, rate: Rate | None) -> Hosts:
        return self.enter_context(Hosts(2, rate(self) if rate else None))


@dataclass(frozen=True)
class Tolerance:
    """How far an output may be from its workload's expected one."""

    largest: float = np.inf  # For any element.
    relative: float = np.inf  # For the error's norm, as a share of the result's.

    def check(self, actual: Array, expected: Array) -> None:
        np.testing.assert_equal(actual.shape, expected.shape)
        error = actual.astype(np.float64) - expected
        largest, relative = np.abs(error).max(), np.linalg.norm(error) / np.linalg.norm(expected)
        if not (largest <= self.largest and relative <= self.relative):
            raise AssertionError(f"the largest error is {largest:.2e} and the relative one {relative:.2e}")


class Contender(ABC):
    @abstractmethod
    def set_up(self, stage: Stage) -> Command:
        """Gives the command for `report`."""

    def report(self, command: Command, seconds: float) -> Report:
        report: Report = json.loads(capture(*command, "--seconds", str(seconds)))
        return report


@dataclass(frozen=True)
class Runtime(Contender):
    """A contender that runs a model. It is timed only if its output is right."""

    recipe: Recipe
    tolerance: Tolerance

    @abstractmethod
    def run_command(self, stage: Stage) -> Command: ...

    def time_command(self, stage: Stage) -> Command:
        return self.run_command(stage)

    def thread_flags(self, stage: Stage) -> Command:
        return ["--threads", stage.threads]

    def output(self, stage: Stage, inputs: list[str]) -> Array:
        folder = stage.new_folder()
        capture(*self.run_command(stage), *input_flags(inputs), *self.thread_flags(stage), "-o", folder)
        named = folder / f"{stage.workload(self.recipe).output}.npy"
        (file,) = [named] if named.exists() else folder.iterdir()
        output: Array = np.load(file)
        return output

    def set_up(self, stage: Stage) -> Command:
        workload = stage.workload(self.recipe)
        try:
            self.tolerance.check(self.output(stage, workload.inputs), workload.expected)
        except AssertionError as error:
            sys.exit(f"{self} is wrong: {error}")
        return [*self.time_command(stage), *input_flags(workload.inputs), *self.thread_flags(stage)]


@dataclass(frozen=True)
class Tilefuse(Runtime):
    flags: str = ""  # For `tilefuse compile`.

    def plan(self, stage: Stage) -> Path:
        return stage.plan(stage.workload(self.recipe).model, self.flags)

    def weight_bytes(self, stage: Stage) -> int:
        return int(json.loads(capture("tilefuse", "inspect", self.plan(stage), "--json"))["weight_bytes"])

    def run_command(self, stage: Stage) -> Command:
        return ["tilefuse", "run", self.plan(stage)]

    def time_command(self, stage: Stage) -> Command:
        return ["tilefuse", "bench", self.plan(stage), "--json"]


class OnnxRuntime(Runtime):
    def run_command(self, stage: Stage) -> Command:
        return [sys.executable, "-m", "bench.workers.onnxruntime_worker", stage.workload(self.recipe).model]


@dataclass(frozen=True)
class OpenVino(Runtime):
    int8_activations: bool = False

    def run_command(self, stage: Stage) -> Command:
        flags = ["--int8-activations"] if self.int8_activations else []
        return [*openvino_program("bench.workers.openvino_worker"), stage.workload(self.recipe).model, *flags]


class LlamaCpp(Runtime):
    """It has no importer for ONNX, so it takes only the chains of dense layers."""

    def run_command(self, stage: Stage) -> Command:
        return [sys.executable, "-m", "bench.workers.ggml", stage.workload(self.recipe).model]


def build_probe(name: str, compiler: str, stage: Stage, *flags: str) -> Path:
    source, probe = Path(__file__).parent / "probes" / f"{name}.cc", stage.new_folder() / name
    capture(compiler, "-std=c++20", "-O3", "-march=native", "-pthread", *flags, source, "-o", probe)
    return probe
