"""Compiles a random checkpoint, and measures the time and the memory that this takes."""

from __future__ import annotations

import re
import subprocess
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from bench.bytes_read import read
from bench.contenders import Command, Contender, Report, Stage
from bench.workloads.random_models import RandomModel

FLAGS = "--paged-kv --kv-type f16 --quantize int4 --rounding nearest --activations int8"
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Compiled:
    plan: Path
    seconds: float
    peak_bytes: int


def anonymous_bytes(process: int) -> int:
    """With its descendants'. The pages of mapped files do not count, since the kernel can drop them."""
    status = read(Path(f"/proc/{process}/status"))
    own = 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)))
    children = read(Path(f"/proc/{process}/task/{process}/children")).split()
    return own + sum(anonymous_bytes(int(child)) for child in children)


@lru_cache(None)
def compiled(model: RandomModel) -> Compiled:
    """Once in each run of the benchmark, since it takes longer than a round."""
    plan = model.folder().with_name(f"{model.name}.plan")
    command: Command = ["tilefuse", "compile", model.folder(), "-o", plan, *FLAGS.split()]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as compiler:
        while compiler.poll() is None:
            peak = max(peak, anonymous_bytes(compiler.pid))
            time.sleep(POLL_SECONDS)
    if compiler.returncode:
        raise subprocess.CalledProcessError(compiler.returncode, command)
    return Compiled(plan, time.perf_counter() - start, peak)


@dataclass(frozen=True)
class CompilingCheckpoint(Contender):
    model: RandomModel

    def set_up(self, stage: Stage) -> Command:
        return []

    def report(self, command: Command, seconds: float) -> Report:
        result = compiled(self.model)
        plan_bytes = result.plan.stat().st_size
        return {
            "median_seconds": result.seconds,
            "checkpoint_bytes": sum(tensor.length for tensor in self.model.checkpoint().tensors.values()),
            "plan_bytes": plan_bytes,
            "peak_bytes": result.peak_bytes,
            "excess_bytes": result.peak_bytes - plan_bytes,
        }
