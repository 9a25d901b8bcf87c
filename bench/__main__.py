"""Alternates tilefuse and ONNX Runtime on each workload, and prints a Markdown table of the ratios."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np

from bench import contenders
from bench.workloads import MAIN_WORKLOAD, WORKLOADS

TOLERANCE = 1e-4

# For each contender, tilefuse first, one report a round.
Results = dict[str, list[dict[str, float]]]


def measure(name: str, arguments: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workload = WORKLOADS[name](folder)
        ours = contenders.tilefuse(workload, arguments.threads, folder)
        everyone = [ours, *contenders.onnx_runtimes(workload, arguments.threads, folder)]
        for peer in everyone[1:]:
            np.testing.assert_allclose(ours.output, peer.output, rtol=0, atol=TOLERANCE, err_msg=name)

        results: Results = {contender.name: [] for contender in everyone}
        for turn in range(arguments.rounds):
            for contender in everyone[:: -1 if turn % 2 else 1]:
                results[contender.name].append(contender.measure(arguments.seconds))
        return results


def row(title: str, results: Results, field: str, show: Callable[[float], str]) -> str:
    """Compares with the peer's best setting for this figure, round by round."""
    figures = {name: [report[field] for report in reports] for name, reports in results.items()}
    ours = figures.pop("tilefuse")
    best, *others = sorted(figures, key=lambda name: median(figures[name]))
    low, middle, high = np.percentile(np.divide(figures[best], ours), [25, 50, 75])
    theirs = show(median(figures[best])) + (f", {best}" if others else "")
    cells = [title, show(median(ours)), theirs, f"**{middle:.2f}x**", f"{low:.2f}-{high:.2f}"]
    cells.append(", ".join(f"{median(np.divide(figures[name], ours)):.2f}x" for name in others))
    return f"| {' | '.join(cells)} |"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms"


def megabytes(count: float) -> str:
    return f"{count / 1e6:.0f} MB"


def describe_setting(arguments: argparse.Namespace) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["Unnamed CPU"]
    release, _, instruction_set, *_ = contenders.capture("tilefuse", "--version").splitlines()
    return (
        f"{cpu[0]} ({instruction_set.split()[-1]}), {arguments.threads} threads, {arguments.rounds} rounds; "
        f"{release}, ONNX Runtime {version('onnxruntime')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the workloads whose names hold one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--seconds", type=float, default=0.6, help="of timing, for each contender in each round"
    )
    arguments = parser.parse_args()
    names = [name for name in WORKLOADS if any(part in name for part in arguments.only or [""])]
    if not names:
        sys.exit("No workload has such a name. They are:\n  " + "\n  ".join(WORKLOADS))

    print(describe_setting(arguments), end="\n\n")
    print("| Work | tilefuse | ONNX Runtime at its best | Ratio | Middle half | Against its other setting |")
    print("| --- " * 6 + "|")
    extra_rows = []
    for name in names:
        results = measure(name, arguments)
        print(row(name, results, "median_seconds", milliseconds), flush=True)
        if name == MAIN_WORKLOAD:
            extra_rows.append(row("MiniLM, file to ready session", results, "load_seconds", milliseconds))
            extra_rows.append(row(f"{name}, peak memory", results, "peak_memory_bytes", megabytes))
    print("\n".join(extra_rows))


if __name__ == "__main__":
    main()
