"""Alternates tilefuse and its peers on each workload, and prints Markdown tables of the ratios.

`./dev bench zoo` measures many more kinds of model, and `./dev bench accuracy` what quantizing costs.
"""

from __future__ import annotations

import argparse
import sys

from bench.comparison import Comparison, measure
from bench.contenders import LlamaCpp, Stage
from bench.generation.contenders import Generator, LlamaCppGenerator
from bench.report import page
from bench.setting import describe_setting
from bench.tables import TABLES
from bench.tables.table import Table
from tools.environment import ensure_llama_cpp
from tools.hosts import HostsUnavailableError


def measure_table(
    table: Table, chosen: list[Comparison], arguments: argparse.Namespace
) -> dict[str, list[str]]:
    """Prints the rows as they come. Comparisons that have the same peers are measured in the same rounds."""
    columns = table.all_columns()
    seconds = table.seconds if arguments.seconds is None else arguments.seconds
    print(f"\n### {table.title}\n")
    page.print_row(columns)
    page.print_row("---" for _ in columns)
    rows: dict[str, list[str]] = {}
    with Stage(arguments.threads) as stage:
        for comparison in chosen:
            if comparison.name not in rows:
                together = [other for other in chosen if table.together or other.peers == comparison.peers]
                try:
                    for result in measure(together, stage, arguments.rounds, seconds):
                        rows[result.comparison.name] = [cell(result) for cell in columns.values()]
                except HostsUnavailableError as error:
                    page.print_row([comparison.name, f"Skipped: {error}"])
                    continue
            page.print_row(rows[comparison.name])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the rows whose names hold one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--seconds",
        type=float,
        help="of timing, for each contender in each round (default: 0.3 to 1, by table; not for decoders)",
    )
    parser.add_argument(
        "--write", action="store_true", help=f"put the rows into {page.PAGE.name} and its chart"
    )
    parser.add_argument(
        "--prepare", action="store_true", help="only write the files that are kept between runs"
    )
    arguments = parser.parse_args()
    names = [comparison.name for table in TABLES for comparison in table.comparisons]
    wanted = {name for name in names if any(part in name for part in arguments.only or [""])}
    if not wanted:
        sys.exit("No row has such a name. They are:\n  " + "\n  ".join(names))

    rows = [comparison for table in TABLES for comparison in table.comparisons if comparison.name in wanted]
    everyone = [one for row in rows for one in row.contenders()]
    has_llama = arguments.write or any(isinstance(one, (LlamaCpp, LlamaCppGenerator)) for one in everyone)
    if has_llama:
        ensure_llama_cpp()  # Compiling it takes many minutes.
    if arguments.prepare:
        for generator in dict.fromkeys(one for one in everyone if isinstance(one, Generator)):
            generator.prepare()
        return
    setting = describe_setting(f"{arguments.threads} threads", has_llama)
    print(f"{setting}; {arguments.rounds} rounds")
    for table in TABLES:
        if chosen := [comparison for comparison in table.comparisons if comparison.name in wanted]:
            measured = measure_table(table, chosen, arguments)
            if arguments.write:
                page.write(setting, measured)


if __name__ == "__main__":
    main()
