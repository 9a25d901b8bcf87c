"""Measures matmuls on a GPU, beside cuBLASLt and PyTorch, and prints a table in Markdown.

The time of a layer is the difference between a long chain and a short one, so launches and copies cancel.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import numpy as np
import torch

from bench.gpu.contenders import Dense, Run, Tilefuse, median_seconds
from bench.gpu.layers import FORMATS, WEIGHTS, Chain, Layer
from bench.gpu.library import Array

LENGTHS = [WEIGHTS, 13 * WEIGHTS]
SLOPE = 0.125

# Each layer, with its numbers of rows.
WORK = [
    (Layer(256, "float32", slope=SLOPE), [256]),
    (Layer(1024, "float32", slope=SLOPE), [1024]),
    (Layer(4096, "float32", slope=SLOPE), [1, 128, 4096]),
    (Layer(256, "float16", slope=SLOPE), [256]),
    (Layer(1024, "float16", slope=SLOPE), [1024]),
    (Layer(4096, "float16", slope=SLOPE), [1, 16, 128, 4096]),
    (Layer(8192, "float16", "mxfp4"), [1, 16, 128, 2048]),
    (Layer(8192, "float32", "mxfp4"), [1]),
    *((Layer(8192, "float16", name), [1, 128]) for name in FORMATS if name != "mxfp4"),
]


def title(layer: Layer, rows: int) -> str:
    work = (
        f"{layer.format} weights, {layer.activations}" if layer.format else f"{layer.activations} + LeakyRelu"
    )
    return f"{work}, {rows}×{layer.size}×{layer.size}"  # noqa: RUF001


def check(name: str, run: Run, expected: Array) -> None:
    for _ in range(3):  # The last replays a graph.
        actual = run()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error < (1e-5 if actual.dtype == np.float32 else 3e-3):
        raise SystemExit(f"{name} is off by {error:.1e}")


def measure(contenders: dict[str, list[Run]], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    warm_up = 2
    for turn in range(warm_up + rounds):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            short, long = map(median_seconds, contenders[name])
            times[name].append((long - short) / (LENGTHS[1] - LENGTHS[0]))
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def row_of(name: str, times: dict[str, list[float]]) -> str:
    own, *peers = times.values()
    cells = [name, *(f"{statistics.median(seconds) * 1e6:.1f} µs" for seconds in times.values())]
    for seconds in peers:
        low, middle, high = statistics.quantiles(np.divide(seconds, own))
        cells.append(f"**{middle:.2f}×** ({low:.2f}-{high:.2f})")  # noqa: RUF001
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", type=Path, help="the folder of tilefuse's libraries")
    parser.add_argument("only", nargs="?", default="", help="measure the rows whose names hold this")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.rounds} rounds\n")
    print(
        "| Work | tilefuse | cuBLASLt | PyTorch | Against cuBLASLt | Against PyTorch |\n" + "| --- " * 6 + "|"
    )
    for layer, all_rows in WORK:
        if not (wanted := [rows for rows in all_rows if arguments.only in title(layer, rows)]):
            continue
        chain = Chain(layer)
        expected = chain.first_row_after(LENGTHS[0])
        own, peers = Tilefuse(chain, arguments.libraries, LENGTHS), Dense(chain, arguments.libraries, LENGTHS)
        for rows in wanted:
            contenders = {
                "tilefuse": own.runs(rows),
                "cuBLASLt": peers.cublaslt(rows),
                "PyTorch": peers.pytorch(rows),
            }
            for name, runs in contenders.items():
                check(name, runs[0], expected)
            print(row_of(title(layer, rows), measure(contenders, arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
