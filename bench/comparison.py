"""A comparison of tilefuse with its peers, and the alternating rounds that measure it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from bench.contenders import Contender, Report, Stage
from bench.limits import Limit
from bench.workers.timing import Array


@dataclass
class Comparison:
    name: str
    ours: Contender
    peers: Mapping[str, Contender]  # Each that may be the best, by name. A lone one needs none.
    beside: Sequence[Contender] = ()  # Timed in the same rounds, for columns of their own.
    figure: str = "median_seconds"  # The field of the reports that is compared.
    limit: Limit | None = None
    work_growth: float = 1  # If the peer is tilefuse on a larger size: how many times the work that is.

    def contenders(self) -> list[Contender]:
        return [*self.peers.values(), self.ours, *self.beside, *filter(None, [self.limit])]


@dataclass
class Result:
    comparison: Comparison
    stage: Stage
    reports: dict[Contender, list[Report]]  # One a round.

    def figures(self, contender: Contender) -> list[float]:
        figure = "median_seconds" if isinstance(contender, Limit) else self.comparison.figure
        return [report[figure] for report in self.reports[contender]]

    def ratios(self, other: Contender) -> Array:
        """Round by round. Above 1, tilefuse is the faster, or the smaller."""
        return np.divide(self.figures(other), self.figures(self.comparison.ours))

    def ranked_peers(self) -> list[tuple[str, Contender]]:
        return sorted(self.comparison.peers.items(), key=lambda peer: median(self.figures(peer[1])))

    def best_peer(self) -> Contender:
        return self.ranked_peers()[0][1]


def measure(comparisons: Sequence[Comparison], stage: Stage, rounds: int, seconds: float) -> list[Result]:
    """A contender that is in several of the comparisons runs once a round for them all."""
    everyone = list(dict.fromkeys(one for comparison in comparisons for one in comparison.contenders()))
    commands = {contender: contender.set_up(stage) for contender in everyone}
    reports: dict[Contender, list[Report]] = {contender: [] for contender in everyone}
    for turn in range(rounds):
        for contender in everyone[:: -1 if turn % 2 else 1]:
            reports[contender].append(contender.report(commands[contender], seconds))
    return [Result(comparison, stage, reports) for comparison in comparisons]
