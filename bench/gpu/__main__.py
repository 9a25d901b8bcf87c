"""Measures tilefuse on a GPU, and prints tables in Markdown. It checks each result before it times it."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from bench.gpu import work
from bench.gpu.benchmark import benchmark
from bench.gpu.fitting import fit
from bench.gpu.library import Library
from bench.gpu.tuning import tune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verb", choices=["benchmark", "tune", "fit"], help="tune also fits; fit needs no GPU")
    parser.add_argument(
        "--libraries", type=Path, default=Path("lib"), help="the folder of tilefuse's libraries"
    )
    parser.add_argument(
        "--table", type=Path, default=Path("timings.jsonl"), help="tune writes it, and fit reads it"
    )
    parser.add_argument("--only", default="", help="measure the rows whose names hold this")
    parser.add_argument("--small", action="store_true", help="take tiny sizes, for the emulator")
    arguments = parser.parse_args()
    if arguments.verb == "fit":
        return fit(arguments.table)

    library, rounds = Library(arguments.libraries.resolve()), 1 if arguments.small else 7
    if arguments.verb == "tune":
        is_right = tune(library, arguments.small, arguments.only, arguments.table)
        print()
        fit(arguments.table)
    else:
        print(f"{work.describe_peers()}, {rounds} rounds\n")
        is_right = benchmark(work.all_work(library, arguments.small), arguments.only, rounds)
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
