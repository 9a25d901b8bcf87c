"""The page of figures, and the chart that the benchmark draws from it."""

from __future__ import annotations

from xml.etree import ElementTree

import pytest

from bench.accuracy import chart as accuracy_chart
from bench.report import chart, page
from bench.tables import TABLES

SMALL = """Measured on an abacus.

| Work | tilefuse | The fastest peer | Ratio | Middle half |
| --- | --- | --- | --- | --- |
| sum | 1 ms | 2 ms, <slow> | **2.00x** | 1.90-2.10 |
| sum of more | 4 ms | 2 ms, quick | **0.50x** | 0.50-0.50 |
| not yet measured |  |  |  |  |

| Work | tilefuse | One rank | Ratio | Middle half |
| --- | --- | --- | --- | --- |
| not in the chart | 1 ms | 1 ms | **1.00x** | 1.00-1.00 |
"""


def test_a_row_replaces_only_its_namesake() -> None:
    lines = page.with_figures(SMALL, "a slide rule", {"sum": ["sum", "3 ms"]}).splitlines()
    old = SMALL.splitlines()
    assert lines == ["Measured on a slide rule.", *old[1:4], "| sum | 3 ms |", *old[5:]]
    with pytest.raises(LookupError, match="product"):
        page.with_figures(SMALL, "", {"product": ["product"]})


def test_half_and_twice_as_fast_are_equal_bars_on_either_side_of_one() -> None:
    picture = ElementTree.fromstring(chart.draw(SMALL, "an abacus"))
    won, lost = (bar.attrib for bar in picture.findall("{*}rect[@x]"))
    assert float(lost["x"]) + float(lost["width"]) == float(won["x"])
    assert (won["width"], won["fill"], lost["fill"]) == (lost["width"], chart.FASTER, chart.SLOWER)


def test_the_page_has_every_row_and_the_chart_shows_its_figures() -> None:
    text = page.PAGE.read_text()
    names = [row.name for table in TABLES for row in table.comparisons]
    assert [name for name in names if text.count(f"\n| {name} |") != 1] == []
    assert page.CHART.read_text() == chart.draw(text, page.CAPTION)


def test_the_chart_of_accuracy_shows_its_pages_figures() -> None:
    accuracy = page.PAGE.with_name("accuracy.md")
    assert accuracy.with_suffix(".svg").read_text() == accuracy_chart.draw(accuracy.read_text())


def test_each_row_stands_under_the_columns_that_the_benchmark_writes() -> None:
    blocks = page.PAGE.read_text().split("\n\n")
    for table in TABLES:
        columns = table.all_columns()
        for row in table.comparisons:
            (block,) = (block for block in blocks if f"\n| {row.name} |" in block)
            assert {line.count("|") for line in block.splitlines()} == {len(columns) + 1}, row.name
            # The page may give the third column, the peer's, a title of its own.
            titles = block.splitlines()[0].strip("| ").split(" | ")
            assert titles[3:] == list(columns)[3:], row.name
