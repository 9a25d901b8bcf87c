"""Draws the ratios of a page's tables as an SVG of bars."""

from __future__ import annotations

import math
from dataclasses import dataclass
from html import escape

LABEL_WIDTH, PLOT_WIDTH, NOTE_WIDTH = 380, 330, 230
ROW_HEIGHT, TOP, BOTTOM = 22, 52, 44
LOWEST, HIGHEST = 0.5, 8
FASTER, SLOWER, INK, FAINT = "#1b7f5c", "#c9701a", "#1f2328", "#d0d7de"
PEER_COLUMN = "The fastest peer"


@dataclass
class Bar:
    name: str
    peer: str
    ratio: float
    spread: tuple[float, float]

    @staticmethod
    def of(cells: list[str]) -> Bar:
        name, _, peer, ratio, middle_half = cells[:5]
        low, high = map(float, middle_half.split("-"))
        return Bar(name, peer.partition(", ")[2], float(ratio.strip("*x")), (low, high))


def bars_in(page: str) -> list[Bar]:
    """One for each measured row of the tables that compare tilefuse with the fastest peer."""
    tables = [block.splitlines() for block in page.split("\n\n") if f"| {PEER_COLUMN} |" in block]
    return [Bar.of(row.strip("| ").split(" | ")) for table in tables for row in table[2:] if "**" in row]


def x_of(ratio: float) -> float:
    """On a logarithmic scale, so that half as fast is as far from 1 as twice as fast."""
    share = math.log(min(max(ratio, LOWEST), HIGHEST) / LOWEST, HIGHEST / LOWEST)
    return round(LABEL_WIDTH + share * PLOT_WIDTH, 1)


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, color: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{color}"/>'


def draw_bar(bar: Bar, y: float) -> list[str]:
    left, right = sorted((x_of(1), x_of(bar.ratio)))
    color = FASTER if bar.ratio >= 1 else SLOWER
    return [
        text(LABEL_WIDTH - 8, y + 4, bar.name, "end"),
        f'<rect x="{left}" y="{y - 7}" width="{right - left:.1f}" height="14" fill="{color}"/>',
        line(x_of(bar.spread[0]), y, x_of(bar.spread[1]), y, INK),
        text(LABEL_WIDTH + PLOT_WIDTH + 8, y + 4, f"{bar.ratio:.2f}x  {bar.peer.partition(' with')[0]}"),
    ]


def draw(page: str, setting: str) -> str:
    bars = bars_in(page)
    width, end = LABEL_WIDTH + PLOT_WIDTH + NOTE_WIDTH, TOP + ROW_HEIGHT * len(bars)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        text(width / 2, 20, "Speed of tilefuse, as a multiple of the fastest peer's", "middle", 15),
        text(width / 2, 38, "Lines span the middle half of the rounds.", "middle"),
        text(width / 2, end + 34, setting, "middle", 11),
    ]
    for tick in (0.5, 1, 2, 4, 8):
        parts.append(line(x_of(tick), TOP, x_of(tick), end, INK if tick == 1 else FAINT))
        parts.append(text(x_of(tick), end + 14, f"{tick}x", "middle"))
    for index, bar in enumerate(bars):
        parts += draw_bar(bar, TOP + ROW_HEIGHT * (index + 0.5))
    head = f'viewBox="0 0 {width} {end + BOTTOM}" font-family="sans-serif" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])
