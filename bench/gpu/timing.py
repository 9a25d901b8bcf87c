"""What is compared, and how it is checked and timed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bench.gpu.library import Array

Run = Callable[[], Array]


class Contender(NamedTuple):
    result: Array
    seconds: Callable[[], float]  # Measures once.


def median_seconds(run: Callable[[], object], duration: float = 0.02) -> float:
    times: list[float] = []
    while sum(times) < duration:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def warmed_up(run: Run) -> Array:
    """The result of the third run, which replays a graph."""
    run()
    run()
    return run().copy()


def contender_of(runs: Sequence[Run], lengths: Sequence[int]) -> Contender:
    """Of one run, or of a layer: the difference of a long run and a short one, so that launches cancel."""
    first, *_ = [warmed_up(run) for run in runs]
    if len(runs) == 1:
        return Contender(first, lambda: median_seconds(runs[0]))
    return Contender(
        first, lambda: (median_seconds(runs[1]) - median_seconds(runs[0])) / (lengths[1] - lengths[0])
    )


def check(actual: Array, expected: Array, tolerance: float) -> None:
    difference = actual.astype(np.float64).reshape(expected.shape) - expected
    error = np.linalg.norm(difference) / np.linalg.norm(expected.astype(np.float64))
    if not error < tolerance:
        raise RuntimeError(f"it is off by {error:.1e}")


def tolerance_for(dtype: str) -> float:
    """Of a few layers."""
    return 1e-5 if dtype == "float32" else 3e-3
