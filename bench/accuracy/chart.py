"""Draws divergence against size, from the page's rows, with a panel for each model."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from bench.report.chart import FAINT, FASTER, INK, SLOWER, line, text

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 470, 380, 56, 56, 44
LOWEST, HIGHEST = 1e-4, 1.0
COLORS = {"tilefuse": FASTER, "llama.cpp": SLOWER}


@dataclass(frozen=True, order=True)
class Point:
    megabytes: float
    kl: float
    model: str
    runtime: str


def points_in(page: str) -> list[Point]:
    rows = re.findall(
        r"^\| (\w+), (tilefuse|llama.cpp) `.*` \| (\S+) MB \| (\S+) \| \S+% \|", page, re.MULTILINE
    )
    return sorted(Point(float(size), float(kl), model, runtime) for model, runtime, size, kl in rows)


def draw_panel(points: list[Point], left: float) -> list[str]:
    step = 20 if points[-1].megabytes < 200 else 50
    low, high = points[0].megabytes // step * step, (points[-1].megabytes // step + 1) * step

    def x_of(megabytes: float) -> float:
        return round(left + (megabytes - low) / (high - low) * (WIDTH - LEFT - 16), 1)

    def y_of(kl: float) -> float:
        share = math.log(min(max(kl, LOWEST), HIGHEST) / HIGHEST, LOWEST / HIGHEST)
        return round(TOP + share * (HEIGHT - TOP - BOTTOM), 1)

    middle = x_of((low + high) / 2)
    parts = [
        text(middle, TOP - 8, f"SmolLM2-{points[0].model}", "middle", 13),
        text(middle, HEIGHT - 10, "MB", "middle"),
    ]
    for kl in 1, 0.1, 0.01, 0.001, 0.0001:
        parts += [
            line(left, y_of(kl), x_of(high), y_of(kl), FAINT),
            text(left - 6, y_of(kl) + 4, f"{kl}", "end"),
        ]
    parts += [
        text(x_of(size), HEIGHT - BOTTOM + 16, f"{size}", "middle")
        for size in range(int(low), int(high) + 1, step)
    ]
    for row, (runtime, color) in enumerate(COLORS.items()):
        own = [point for point in points if point.runtime == runtime]
        best = [
            point for index, point in enumerate(own) if all(point.kl < smaller.kl for smaller in own[:index])
        ]
        path = " ".join(f"{x_of(point.megabytes)},{y_of(point.kl)}" for point in best)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"/>')
        dots = [(x_of(point.megabytes), y_of(point.kl)) for point in own] + [
            (x_of(high) - 80, TOP + 14 + 18 * row)
        ]
        parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{color}"/>' for x, y in dots]
        parts.append(text(x_of(high) - 70, TOP + 18 + 18 * row, runtime))
    return parts


def draw(page: str) -> str:
    points = points_in(page)
    models = sorted({point.model for point in points})
    width = WIDTH * len(models)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        text(
            width / 2,
            20,
            "KL divergence from float32, against size. Lines join each runtime's best.",
            "middle",
            15,
        ),
    ]
    for index, model in enumerate(models):
        parts += draw_panel([point for point in points if point.model == model], LEFT + WIDTH * index)
    head = f'viewBox="0 0 {width} {HEIGHT}" font-family="sans-serif" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])
