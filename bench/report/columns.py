"""The cells of the tables. Each function turns a result into one."""

from __future__ import annotations

from statistics import median

import numpy as np

from bench.bytes_read import bytes_read_by_ranks
from bench.comparison import Result
from bench.contenders import Contender, Rate, Runtime, Stage, Tilefuse
from bench.ranks import TwoRanks
from bench.workers.timing import Array
from bench.workloads.floats import save_inputs
from models import sentences


def typical_figure(result: Result, contender: Contender) -> str:
    value = median(result.figures(contender))
    if result.comparison.figure.endswith("bytes"):
        return f"{value / 1e6:.0f} MB"
    if result.comparison.figure.endswith("per_token"):
        return f"{1 / value:.0f} tokens/s"
    if value >= 1:
        return f"{value:.3g} s"
    return f"{value * 1e6:.3g} µs" if value < 1e-4 else f"{value * 1e3:.3g} ms"


def ours(result: Result) -> str:
    return typical_figure(result, result.comparison.ours)


def peer(result: Result) -> str:
    name, best = result.ranked_peers()[0]
    return typical_figure(result, best) + (f", {name}" if name else "")


def ratio(result: Result) -> str:
    return f"**{median(result.ratios(result.best_peer())):.2f}x**"


def middle_half(result: Result) -> str:
    low, high = np.percentile(result.ratios(result.best_peer()), [25, 75])
    return f"{low:.2f}-{high:.2f}"


def other_peers(result: Result) -> str:
    return "; ".join(f"{typical_figure(result, other)}, {name}" for name, other in result.ranked_peers()[1:])


def plain_share(result: Result) -> str:
    contender = result.comparison.ours
    assert isinstance(contender, Tilefuse)
    steps = contender.report([*contender.set_up(result.stage), "--profile"], 1)["steps"]
    plain = sum(step["median_seconds"] for step in steps if not step["tuned"])
    return f"{plain / sum(step['median_seconds'] for step in steps):.1%}"


def against_beside(result: Result) -> str:
    return ", ".join(f"{median(result.ratios(other)):.2f}x" for other in result.comparison.beside)


def share_of_limit(result: Result) -> str:
    if not (limit := result.comparison.limit):
        return ""
    rate = limit.describe_rate(result.reports[limit][0], median(result.figures(limit)))
    return f"{median(result.ratios(limit)):.0%} of {rate}"


def work_growth(result: Result) -> str:
    return f"{result.comparison.work_growth:.3g}x"


def peer_weight_types(result: Result) -> str:
    return str(result.reports[result.best_peer()][0]["weight_types"])


def plan_size(result: Result) -> str:
    assert isinstance(result.comparison.ours, Tilefuse)
    return f"{result.comparison.ours.plan(result.stage).stat().st_size / 1e6:.1f} MB"


def peak_memory(result: Result) -> str:
    """The highest peak of any round."""
    peak = max(report["peak_memory_bytes"] for report in result.reports[result.comparison.ours])
    return f"{peak / 1e6:.0f} MB"


def share_read(result: Result) -> str:
    """The bytes that each rank reads from files, over the weights of the plan that is not sharded."""
    sharded, whole = result.comparison.ours, result.best_peer()
    assert isinstance(sharded, TwoRanks) and isinstance(whole, Tilefuse)
    weight_bytes = whole.weight_bytes(result.stage)
    return ", ".join(f"{size / weight_bytes:.0%}" for size in bytes_read_by_ranks(sharded, result.stage))


def link_rate(rate: Rate, result: Result) -> str:
    bits_per_second = result.stage.two_hosts(rate).bits_per_second
    assert bits_per_second
    return f"{bits_per_second / 1e6:.0f} Mbit/s"


def throughput(result: Result) -> str:
    """The size of the tensor that is reduced, over the time that takes."""
    size = result.reports[result.best_peer()][0]["bytes"]
    return f"{size / median(result.figures(result.comparison.ours)) / 1e9:.3g} GB/s"


def cosines(float32: Runtime, result: Result, of_peer: bool = False) -> str:
    """The lowest and the mean cosine of MiniLM's sentence embeddings to those of `float32`."""
    runtime = result.best_peer() if of_peer else result.comparison.ours
    assert isinstance(runtime, Runtime)
    values = sentences.cosines(embeddings(runtime, result.stage), embeddings(float32, result.stage))
    return f"{values.min():.5f}, {values.mean():.5f}"


def embeddings(runtime: Runtime, stage: Stage) -> Array:
    return sentences.embeddings(lambda inputs: runtime.output(stage, save_inputs(inputs, stage.new_folder())))
