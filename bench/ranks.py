"""The contenders that run on a set number of ranks, and where those ranks run."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import median

from bench.contenders import Command, Contender, Rate, Stage, Tilefuse, build_probe, capture


class Launcher(ABC):
    @abstractmethod
    def mpirun(self, stage: Stage) -> Command:
        """The start of a command that runs two ranks."""


@dataclass(frozen=True)
class OneHost(Launcher):
    def mpirun(self, stage: Stage) -> Command:
        # Open MPI counts two hardware threads of one core as room for one rank.
        placement = ["-n", "2", "--use-hwthread-cpus", "--bind-to", "none"]
        return ["mpirun", "--allow-run-as-root", *placement, "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]


@dataclass(frozen=True)
class TwoHosts(Launcher):
    rate: Rate | None = None

    def mpirun(self, stage: Stage) -> Command:
        return [*stage.two_hosts(self.rate).mpirun(ranks_per_host=1)]


@dataclass(frozen=True)
class OneRank(Tilefuse):
    threads: int = 1

    def thread_flags(self, stage: Stage) -> Command:
        return ["--threads", str(self.threads)]


@dataclass(frozen=True)
class TwoRanks(Tilefuse):
    """Each is a process of one thread."""

    launcher: Launcher = OneHost()
    replay: bool = False

    def thread_flags(self, stage: Stage) -> Command:
        return ["--threads", "1"]

    def run_command(self, stage: Stage) -> Command:
        return [*self.launcher.mpirun(stage), *super().run_command(stage)]

    def time_command(self, stage: Stage) -> Command:
        replay = ["--replay"] if self.replay else []
        return [*self.launcher.mpirun(stage), *super().time_command(stage), *replay]


@dataclass(frozen=True)
class AllReduceProbe(Contender):
    """Open MPI's own sum of floats, with nothing around it."""

    size: int  # In bytes.
    launcher: Launcher
    options: str  # For `mpirun`.

    def set_up(self, stage: Stage) -> Command:
        mpirun = [*self.launcher.mpirun(stage), *self.options.split()]
        return [*mpirun, build_probe("allreduce_probe", "mpicxx", stage), str(self.size)]


def rate_to_match(compute: Tilefuse, stage: Stage) -> float:
    """The rate at which summing its result takes as long as computing it. Each of two ranks sends that
    result's size: half as its addends, and half as the sums that it made."""
    command = [*compute.set_up(stage), "--seconds", "0.5"]
    seconds: float = median(json.loads(capture(*command))["median_seconds"] for _ in range(3))
    return 8 * stage.workload(compute.recipe).expected.nbytes / seconds
