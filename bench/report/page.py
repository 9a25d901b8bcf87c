"""Puts new figures into the documentation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from bench.report import chart
from tools.environment import ROOT

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
SETTING_PREFIX = "Measured on "
CAPTION = "Two threads. The page names each row's processor."


def as_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def print_row(cells: Iterable[str]) -> None:
    print(as_row(cells), flush=True)


def with_figures(page: str, setting: str, rows: Mapping[str, list[str]]) -> str:
    """A row takes the place of the one that has its name. The others stay as they are."""
    lines = page.splitlines()
    news = {f"| {name} |": as_row(cells) for name, cells in rows.items()}
    for start, new in {SETTING_PREFIX: f"{SETTING_PREFIX}{setting}.", **news}.items():
        places = [index for index, line in enumerate(lines) if line.startswith(start)]
        if len(places) != 1:
            raise LookupError(f"{len(places)} lines of {PAGE.name} start with {start!r}")
        lines[places[0]] = new
    return "\n".join(lines) + "\n"


def write(setting: str, rows: Mapping[str, list[str]]) -> None:
    page = with_figures(PAGE.read_text(), setting, rows)
    PAGE.write_text(page)
    CHART.write_text(chart.draw(page, CAPTION))
