"""Compiles a checkpoint, and measures the time and the memory that this takes."""

from __future__ import annotations

import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from bench.bytes_read import read
from bench.contenders import Command, Contender, Report, Stage
from bench.generation.files import compile_command
from bench.generation.models import Model

POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Compiled:
    plan_bytes: int
    seconds: float
    peak_bytes: int


def anonymous_bytes(process: int) -> int:
    """With its descendants'. The pages of mapped files do not count, since the kernel can drop them."""
    status = read(Path(f"/proc/{process}/status"))
    own = 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)))
    children = read(Path(f"/proc/{process}/task/{process}/children")).split()
    return own + sum(anonymous_bytes(int(child)) for child in children)


@lru_cache(None)
def compiled(model: Model) -> Compiled:
    """Once in each run of the benchmark, since it takes longer than a round."""
    with tempfile.NamedTemporaryFile(suffix=".plan") as plan:
        command = compile_command(model, Path(plan.name))
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as compiler:
            while compiler.poll() is None:
                peak = max(peak, anonymous_bytes(compiler.pid))
                time.sleep(POLL_SECONDS)
        if compiler.returncode:
            raise subprocess.CalledProcessError(compiler.returncode, command)
        return Compiled(Path(plan.name).stat().st_size, time.perf_counter() - start, peak)


@dataclass(frozen=True)
class CompilingCheckpoint(Contender):
    model: Model

    def set_up(self, stage: Stage) -> Command:
        return []

    def report(self, command: Command, seconds: float) -> Report:
        result = compiled(self.model)
        return {
            "median_seconds": result.seconds,
            "checkpoint_bytes": sum(tensor.length for tensor in self.model.checkpoint().tensors.values()),
            "plan_bytes": result.plan_bytes,
            "peak_bytes": result.peak_bytes,
            "excess_bytes": result.peak_bytes - result.plan_bytes,
        }
