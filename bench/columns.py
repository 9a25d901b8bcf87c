"""The cells of the tables. Each function turns a result into one."""

from __future__ import annotations

from statistics import median

import numpy as np

from bench.comparison import Result
from bench.contenders import Contender, Runtime, Stage
from bench.worker import Array
from bench.workloads import save_inputs
from models import sentences


def typical_figure(result: Result, contender: Contender) -> str:
    value = median(result.figures(contender))
    return f"{value / 1e6:.0f} MB" if result.comparison.figure.endswith("bytes") else f"{value * 1e3:.3g} ms"


def ours(result: Result) -> str:
    return typical_figure(result, result.comparison.ours)


def peer(result: Result) -> str:
    (setting, best), *others = result.ranked_peers()
    return typical_figure(result, best) + (f", {setting}" if others else "")


def ratio(result: Result) -> str:
    return f"**{median(result.ratios(result.best_peer())):.2f}x**"


def middle_half(result: Result) -> str:
    low, high = np.percentile(result.ratios(result.best_peer()), [25, 75])
    return f"{low:.2f}-{high:.2f}"


def other_settings(result: Result) -> str:
    return ", ".join(f"{median(result.ratios(other)):.2f}x" for _, other in result.ranked_peers()[1:])


def against_beside(result: Result) -> str:
    beside = result.comparison.beside
    return f"{median(result.ratios(beside)):.2f}x" if beside else ""


def share_of_bandwidth(result: Result) -> str:
    probe = result.comparison.beside
    if probe is None:
        return ""
    bandwidth = result.reports[probe][0]["bytes"] / median(result.figures(probe))
    return f"{median(result.ratios(probe)):.0%} of {bandwidth / 1e9:.1f} GB/s"


def peer_weight_types(result: Result) -> str:
    return str(result.reports[result.best_peer()][0]["weight_types"])


def plan_size(result: Result) -> str:
    return f"{result.comparison.ours.plan(result.stage).stat().st_size / 1e6:.1f} MB"


def cosines(float32: Runtime, result: Result, of_peer: bool = False) -> str:
    """The lowest and the mean cosine of MiniLM's sentence embeddings to those of `float32`."""
    runtime = result.best_peer() if of_peer else result.comparison.ours
    values = sentences.cosines(embeddings(runtime, result.stage), embeddings(float32, result.stage))
    return f"{values.min():.5f}, {values.mean():.5f}"


def embeddings(runtime: Runtime, stage: Stage) -> Array:
    return sentences.embeddings(lambda inputs: runtime.output(stage, save_inputs(inputs, stage.new_folder())))
