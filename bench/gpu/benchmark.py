"""tilefuse, by default and with every trial, beside cuBLASLt and PyTorch, as a table in Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bench.gpu.library import Choice, trying
from bench.gpu.timing import Contender, check
from bench.gpu.work import Work

PEERS = ["cuBLASLt", "PyTorch"]
TRIALS = {"Default": "", "Trial": "all"}
COLUMNS = ["Work", "Paths", "Kernels", "tilefuse", *PEERS, *(f"Against {peer}" for peer in PEERS)]


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(columns: Sequence[str]) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def measure(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    warm_up = rounds // 3
    for turn in range(warm_up + rounds):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            times[name].append(contenders[name].seconds())
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def _cells(times: dict[str, list[float]], own: str) -> Iterator[str]:
    for name in [own, *PEERS]:
        yield f"{statistics.median(times[name]) * 1e6:.1f} µs" if name in times else ""
    for peer in PEERS:
        if peer in times:
            low, middle, high = np.quantile(np.divide(times[peer], times[own]), [0.25, 0.5, 0.75])
        yield f"**{middle:.2f}×** ({low:.2f}-{high:.2f})" if peer in times else ""  # noqa: RUF001


def compare(work: Work, rounds: int) -> bool:
    """Prints its rows, and gives whether every contender was right. A failure does not stop the others."""
    contenders: dict[str, Contender] = {}
    choices: dict[str, list[Choice]] = {}
    expected = work.expected() if work.expected else None
    is_right = True
    for name in [*work.peers, *TRIALS]:
        try:
            with trying(TRIALS.get(name, "")) as choices[name]:
                contender = work.own("cuda") if name in TRIALS else work.peers[name]()
            if expected is None:
                expected = (work.own("cpu") if name in TRIALS else contender).result
            check(contender.result, expected, work.tolerance)
            contenders[name] = contender
        except RuntimeError as error:
            print_row([work.title, name, f"FAILED: {error}"])
            is_right = False

    def paths(name: str) -> set[tuple[str, int]]:
        return {(choice["kernel"], choice.get("splits", 1)) for choice in choices[name]}

    if paths("Trial") == paths("Default"):
        contenders.pop("Trial", None)
    times = measure(contenders, rounds)
    for name in filter(times.__contains__, TRIALS):
        kernels = sorted({kernel + " with split K" * (splits > 1) for kernel, splits in paths(name)})
        print_row([work.title, name, ", ".join(kernels), *_cells(times, name)])
    return is_right


def benchmark(all_work: Iterable[Work], only: str, rounds: int) -> bool:
    print_header(COLUMNS)
    results = [compare(work, rounds) for work in all_work if only in work.title]
    return all(results)
