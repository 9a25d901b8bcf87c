"""A table of comparisons, and its columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from bench.comparison import Comparison, Result
from bench.contenders import Tolerance
from bench.report import chart, columns

Columns = dict[str, Callable[[Result], str]]

FLOAT32 = Tolerance(largest=1e-4)


@dataclass
class Table:
    title: str
    peer: str
    comparisons: list[Comparison]
    extra_columns: Columns = field(default_factory=dict)
    seconds: float = 0.3  # Of timing, for each contender in each round.
    together: bool = False  # Whether rows share their rounds even if their peers differ.
    # Whose figures are shown beside the ratio. Those that another table gives are left out.
    figures: Literal["both", "ours", "neither"] = "both"

    def all_columns(self) -> Columns:
        return {
            "Work": lambda result: result.comparison.name,
            **({} if self.figures == "neither" else {"tilefuse": columns.ours}),
            **({self.peer: columns.peer} if self.figures == "both" else {}),
            "Ratio" if self.figures == "both" else f"Against {self.peer}": columns.ratio,
            "Middle half": columns.middle_half,
            **self.extra_columns,
        }


class TableWithoutPeer(Table):
    def all_columns(self) -> Columns:
        return {"Work": lambda result: result.comparison.name, **self.extra_columns}


def against_all(title: str, rows: list[Comparison], extra: Columns | None = None, **options: Any) -> Table:
    """A table against every peer. The chart shows the rows of such tables."""
    shared: Columns = {
        "Share of the limit": columns.share_of_limit,
        "The other peers": columns.other_peers,
    }
    return Table(title, chart.PEER_COLUMN, rows, {**shared, **(extra or {})}, **options)
