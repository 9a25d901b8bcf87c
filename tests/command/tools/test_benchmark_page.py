"""The page of figures, and the chart that the benchmark draws from it."""

from __future__ import annotations

from xml.etree import ElementTree

import pytest

from bench.report import chart, page
from bench.tables import TABLES

SMALL = """Measured on an abacus.
| Work | tilefuse | Peer | Ratio | Middle half | Goal |
| sum | 1 ms | 2 ms, <slow> | **2.00x** | 1.90-2.10 | 1.5x, met |
| sum of more | 4 ms | 2 ms, quick | **0.50x** | 0.50-0.50 | 1x, missed |
| no goal | 1 ms | 1 ms | **1.00x** | 1.00-1.00 |
"""


def test_a_row_replaces_only_its_namesake() -> None:
    lines = page.with_figures(SMALL, "a slide rule", {"sum": ["sum", "3 ms"]}).splitlines()
    old = SMALL.splitlines()
    assert lines == ["Measured on a slide rule.", old[1], "| sum | 3 ms |", *old[3:]]
    with pytest.raises(LookupError, match="product"):
        page.with_figures(SMALL, "", {"product": ["product"]})


def test_half_and_twice_as_fast_are_equal_bars_on_either_side_of_one() -> None:
    picture = ElementTree.fromstring(chart.draw(SMALL, "an abacus"))
    won, lost = (bar.attrib for bar in picture.findall("{*}rect[@x]"))
    assert float(lost["x"]) + float(lost["width"]) == float(won["x"])
    assert (won["width"], won["fill"], lost["fill"]) == (lost["width"], chart.MET, chart.SHORT)


def test_the_page_has_every_row_and_the_chart_shows_its_figures() -> None:
    text = page.PAGE.read_text()
    names = [row.name for table in TABLES for row in table.comparisons]
    assert [name for name in names if text.count(f"\n| {name} |") != 1] == []
    (setting,) = (line for line in text.splitlines() if line.startswith(page.SETTING_PREFIX))
    assert page.CHART.read_text() == chart.draw(text, setting[len(page.SETTING_PREFIX) : -1])
