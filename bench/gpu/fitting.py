"""Fits the weights of the cost model in backend/cuda/steps/tiling.cc to a table of timings."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.gpu.benchmark import print_header, print_row
from bench.gpu.library import Array, Choice


class CostModel:
    """The longer of the parts `compute` and `memory`, plus `latency`. Each is a weighted sum of counts."""

    def __init__(self, timings: Sequence[Choice]) -> None:
        self.names, parts, weights, _ = zip(*timings[0]["terms"])
        self.present_weights = np.array(weights, float)
        self._is_of = {part: np.equal(parts, part) for part in ("compute", "memory", "latency")}
        self._counts = np.array([[count for *_, count in timing["terms"]] for timing in timings], float)
        self._seconds = np.array([timing["seconds"] for timing in timings])
        self._work = np.array([timing["work"] for timing in timings])

    def _shares(self, weights: Array) -> Array:
        """What each term adds to the estimate of each timing."""
        costs = self._counts * weights
        is_compute_bound = costs @ self._is_of["compute"] >= costs @ self._is_of["memory"]
        is_hidden = np.where(is_compute_bound[:, None], self._is_of["memory"], self._is_of["compute"])
        return np.where(is_hidden, 0, costs)

    def fit(self) -> Array:
        """Gauss-Newton on the logarithms, so errors are relative and weights stay positive.

        Only the ratios of the weights matter. A weak pull keeps those that the timings say nothing about.
        """
        pull, steps, step_size = 0.01, 200, 0.3
        cycles = self._seconds * np.median(self._shares(self.present_weights).sum(1) / self._seconds)
        change = np.zeros(len(self.names))
        for _ in range(steps):
            shares = self._shares(self.present_weights * np.exp(change))
            estimates = shares.sum(1)
            jacobian = np.vstack([shares / estimates[:, None], pull * np.eye(len(change))])
            errors = np.concatenate([np.log(cycles / estimates), -pull * change])
            change += step_size * np.clip(np.linalg.lstsq(jacobian, errors, rcond=None)[0], -1, 1)
        return np.asarray(self.present_weights * np.exp(change))

    def regret(self, weights: Array) -> float:
        """The time of its choice over that of the best tiling, as a geometric mean over the shapes."""
        estimates = self._shares(weights).sum(1)
        shapes = [np.equal(self._work, work) for work in np.unique(self._work)]
        ratios = [self._seconds[own][estimates[own].argmin()] / self._seconds[own].min() for own in shapes]
        return float(np.exp(np.mean(np.log(ratios))))


def fit(table: Path) -> None:
    timings = map(json.loads, table.read_text().splitlines())
    model = CostModel([timing for timing in timings if "terms" in timing and timing["seconds"] > 0])
    fitted = model.fit()
    print_header(["Term", "Weight", "Fitted"])
    for name, *weights in zip(model.names, model.present_weights, fitted):
        print_row([name, *(f"{weight:.3g}" for weight in weights)])
    regrets = (f"{model.regret(weights):.3f}" for weights in (model.present_weights, fitted))
    print_row(["The time of its choice over the best", *regrets])
