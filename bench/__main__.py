"""Alternates tilefuse and its peers on each workload, and prints Markdown tables of the ratios."""

from __future__ import annotations

import argparse
import re
import sys
from importlib.metadata import version
from pathlib import Path

from bench.comparison import Comparison, measure
from bench.contenders import Stage, capture
from bench.generators import LlamaCppGenerator
from bench.tables import TABLES, Table, print_row
from tools.environment import ensure_llama_cpp
from tools.hosts import HostsUnavailableError


def print_table(table: Table, chosen: list[Comparison], arguments: argparse.Namespace) -> None:
    """Comparisons that have the same peers are measured in the same rounds."""
    columns = table.all_columns()
    seconds = table.seconds if arguments.seconds is None else arguments.seconds
    print(f"\n### {table.title}\n")
    print_row(columns)
    print_row("---" for _ in columns)
    rows: dict[str, list[str]] = {}
    for comparison in chosen:
        if comparison.name not in rows:
            together = [other for other in chosen if table.together or other.peers == comparison.peers]
            try:
                with Stage(arguments.threads) as stage:
                    for result in measure(together, stage, arguments.rounds, seconds):
                        rows[result.comparison.name] = [cell(result) for cell in columns.values()]
            except HostsUnavailableError as error:
                rows[comparison.name] = [comparison.name, f"Skipped: {error}"]
        print_row(rows[comparison.name])


def describe_setting(arguments: argparse.Namespace, has_llama: bool) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["Unnamed CPU"]
    release, _, instruction_set, *_ = capture("tilefuse", "--version").splitlines()
    mpi = capture("ompi_info", "--version").splitlines()[0]
    llama = f"llama-cpp-python {version('llama-cpp-python')}, " if has_llama else ""
    return (
        f"{cpu[0]} ({instruction_set.split()[-1]}), {arguments.threads} threads, {arguments.rounds} rounds; "
        f"{release}, ONNX Runtime {version('onnxruntime')}, OpenVINO {version('openvino')}, "
        f"{llama}{mpi}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the rows whose names hold one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--seconds",
        type=float,
        help="of timing, for each contender in each round (default: 0.3 to 1, by table; not for SmolLM2)",
    )
    arguments = parser.parse_args()
    names = [comparison.name for table in TABLES for comparison in table.comparisons]
    wanted = {name for name in names if any(part in name for part in arguments.only or [""])}
    if not wanted:
        sys.exit("No row has such a name. They are:\n  " + "\n  ".join(names))

    rows = [comparison for table in TABLES for comparison in table.comparisons if comparison.name in wanted]
    has_llama = any(isinstance(one, LlamaCppGenerator) for row in rows for one in row.contenders())
    if has_llama:
        ensure_llama_cpp()  # Compiling it takes many minutes.
    print(describe_setting(arguments, has_llama))
    for table in TABLES:
        if chosen := [comparison for comparison in table.comparisons if comparison.name in wanted]:
            print_table(table, chosen, arguments)


if __name__ == "__main__":
    main()
