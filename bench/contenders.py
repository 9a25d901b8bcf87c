"""Each runtime, set up for one workload. Every measurement is a fresh process, so that one runtime's
spinning threads never slow another."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.workloads import Workload


@dataclass
class Contender:
    name: str
    command: list[str | Path]
    output: NDArray[np.float32]

    def measure(self, seconds: float) -> dict[str, float]:
        report: dict[str, float] = json.loads(capture(*self.command, "--seconds", str(seconds)))
        return report


def capture(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def tilefuse(workload: Workload, threads: int, folder: Path) -> Contender:
    plan, outputs = folder / "model.plan", folder / "outputs"
    arguments: list[str | Path] = [plan, "-i", workload.inputs, "--threads", str(threads)]
    capture("tilefuse", "compile", workload.model, "-o", plan)
    capture("tilefuse", "run", *arguments, "-o", outputs)
    (output,) = outputs.iterdir()
    return Contender("tilefuse", ["tilefuse", "bench", *arguments, "--json"], np.load(output))


def with_fused_transformer_ops(model: Path, folder: Path) -> Path:
    """ONNX Runtime's offline optimizer finds attention fusions that a session alone does not."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = folder / "optimized.onnx"
    optimize_model(str(model), model_type="bert", opt_level=0).save_model_to_file(str(optimized))
    return optimized


def onnx_runtimes(workload: Workload, threads: int, folder: Path) -> list[Contender]:
    """Every setting that may be ONNX Runtime's best."""
    models = {"as exported": workload.model}
    if workload.is_bert:
        models["optimized offline"] = with_fused_transformer_ops(workload.model, folder)
    contenders = []
    for name, model in models.items():
        command: list[str | Path] = [sys.executable, "-m", "bench.onnxruntime_worker", model]
        command += ["-i", workload.inputs, "--threads", str(threads)]
        capture(*command, "--save", folder / "output.npy")
        contenders.append(Contender(name, command, np.load(folder / "output.npy")))
    return contenders
