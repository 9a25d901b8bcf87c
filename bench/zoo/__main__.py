"""Times many kinds of model on tilefuse, ONNX Runtime and OpenVINO, on one thread and on two."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from bench.contenders import Command, openvino_program
from bench.report import chart, page
from bench.setting import describe_setting
from bench.workers.timing import Array
from bench.zoo import files
from tools.environment import BUILD, ROOT, ensure_clients

PAGE = ROOT / "docs" / "zoo.md"
PACKAGES = {"tilefuse": "tilefuse", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
COLUMNS = [
    "Model",
    "tilefuse",
    chart.PEER_COLUMN,
    "Ratio",
    "Middle half",
    "On two threads",
    "Memory",
    "Error",
]
# One code that differs early on grows through the later layers.
QUANTIZED = re.compile("int8|qdq|qoperator|quantized")


class Worker:
    """It is stopped between its turns, so that its spinning threads never slow another."""

    def __init__(self, package: str, folder: Path, threads: int, stack: ExitStack) -> None:
        self.output = Path(stack.enter_context(tempfile.TemporaryDirectory()), "output.npy")
        program: Command = [sys.executable, "-m", "bench.zoo.worker"]
        if package == "openvino":
            program = openvino_program("bench.zoo.worker")
        errors = subprocess.DEVNULL if package == "openvino" else None  # It cannot run every model.
        words: Command = [*program, package, folder, str(threads), self.output]
        self.process = stack.enter_context(
            subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
        )
        stack.callback(self.process.kill)
        self.seconds: list[float] = []
        self.peak_bytes = 0

    def answer(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        self.process.send_signal(signal.SIGSTOP)
        return line

    def time(self, seconds: float) -> None:
        self.process.send_signal(signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)
        report = json.loads(self.answer())
        self.seconds.append(report["seconds"])
        self.peak_bytes = report["bytes"]


@dataclass
class Timing:
    seconds: float
    peer: str
    peer_seconds: float
    ratios: Array  # Round by round.
    memory_ratio: float
    error: float

    def ratio(self) -> float:
        return float(np.median(self.ratios))


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(actual.astype(float) - expected)) / max(
        float(np.linalg.norm(expected)), 1e-30
    )


def measure(folder: Path, threads: int, arguments: argparse.Namespace) -> Timing | None:
    """Nothing if no peer runs the model."""
    packages = {
        name: package
        for name, package in PACKAGES.items()
        if not (arguments.avx2 and package == "onnxruntime")
    }
    with ExitStack() as stack:
        started = {name: Worker(package, folder, threads, stack) for name, package in packages.items()}
        peers = {name: worker for name, worker in started.items() if worker.answer()}
        if not (ours := peers.pop("tilefuse", None)):
            sys.exit(f"tilefuse cannot run {folder}")
        if not peers:
            return None
        for turn in range(arguments.rounds):
            for worker in [ours, *peers.values()][:: -1 if turn % 2 else 1]:
                worker.time(arguments.seconds)
        name, best = min(peers.items(), key=lambda peer: median(peer[1].seconds))
        return Timing(
            median(ours.seconds),
            name,
            median(best.seconds),
            np.divide(best.seconds, ours.seconds),
            min(peer.peak_bytes for peer in peers.values()) / ours.peak_bytes,
            relative_error(np.load(ours.output), np.load(next(iter(peers.values())).output)),
        )


def cells_of(name: str, one: Timing, two: Timing | None) -> list[str]:
    low, high = np.percentile(one.ratios, [25, 75])
    times = [f"{one.seconds * 1e3:.3g} ms", f"{one.peer_seconds * 1e3:.3g} ms, {one.peer}"]
    ratios = [f"**{one.ratio():.2f}x**", f"{low:.2f}-{high:.2f}", f"{two.ratio():.2f}x" if two else ""]
    return [name, *times, *ratios, f"{one.memory_ratio:.2f}x", f"{one.error:.0e}"]


def summary(timings: dict[str, Timing], threads: str) -> str:
    ratios = {name: timing.ratio() for name, timing in timings.items()}
    mean, lost = geometric_mean(ratios.values()), sum(ratio < 1 for ratio in ratios.values())
    worst = min(ratios, key=ratios.__getitem__)
    return (
        f"On {threads}, the geometric mean of {len(ratios)} models is **{mean:.2f}x**."
        f" tilefuse trails on {lost}, and the worst is {worst} at {ratios[worst]:.2f}x."
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench zoo", description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the models whose names hold one of these")
    parser.add_argument(
        "--folder", type=Path, help="your own models, each as NAME/model.onnx and NAME/feed.npz"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each runtime in each round")
    parser.add_argument("--one-thread", action="store_true", help="do not measure on two")
    parser.add_argument(
        "--avx2", action="store_true", help="hold tilefuse and OpenVINO to AVX2; ONNX Runtime cannot be"
    )
    parser.add_argument(
        "--write", action="store_true", help=f"put the figures into {PAGE.name} and its chart"
    )
    arguments = parser.parse_args()
    if arguments.write and (arguments.only or arguments.folder or arguments.avx2 or arguments.one_thread):
        parser.error("--write takes the whole zoo, as it is measured by default")
    return arguments


def chosen_folders(arguments: argparse.Namespace) -> list[Path]:
    if arguments.folder:
        folders = sorted(feed.parent for feed in arguments.folder.glob("*/feed.npz"))
    else:
        ensure_clients()
        folders = [BUILD / "zoo" / name for name in files.MAKERS]
    chosen = [
        files.ensure(one) for one in folders if any(part in one.name for part in arguments.only or [""])
    ]
    return chosen or sys.exit("No model has such a name. They are: " + ", ".join(one.name for one in folders))


def write(setting: str, figures: str) -> None:
    method = PAGE.read_text().partition("## Method")
    parts = ["# The zoo", f"{page.SETTING_PREFIX}{setting}.", figures, "![The ratios on one thread](zoo.svg)"]
    text = "".join(f"{part}\n\n" for part in parts)
    PAGE.write_text(text + "".join(method[1:]))
    PAGE.with_suffix(".svg").write_text(chart.draw(text, setting))


def main() -> None:
    arguments = parse_arguments()
    if arguments.avx2:
        os.environ.update(TILEFUSE_ISA="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    folders = chosen_folders(arguments)
    setting = describe_setting("1 thread", has_llama=False)
    rows = [page.as_row(COLUMNS), page.as_row("---" for _ in COLUMNS)]
    print(setting, "", *rows, sep="\n", flush=True)
    alone: dict[str, Timing] = {}
    shared: dict[str, Timing] = {}
    for folder in folders:
        if not (one := measure(folder, 1, arguments)):
            continue
        if not arguments.folder and not one.error <= (0.2 if QUANTIZED.search(folder.name) else 1e-3):
            sys.exit(f"tilefuse is wrong on {folder.name}: the relative error is {one.error:.1e}")
        alone[folder.name] = one
        if two := None if arguments.one_thread else measure(folder, 2, arguments):
            shared[folder.name] = two
        rows.append(page.as_row(cells_of(folder.name, one, two)))
        print(rows[-1], flush=True)
    totals = "\n".join(summary(*part) for part in ((alone, "one thread"), (shared, "two threads")) if part[0])
    print(f"\n{totals}")
    if arguments.write:
        write(setting, "\n".join([totals, "", *rows]))


if __name__ == "__main__":
    main()
