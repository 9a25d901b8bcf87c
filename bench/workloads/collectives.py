"""The models that are measured on two ranks. Both ranks are given the same input."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from numpy.random import Generator
from onnx import helper

from bench.workers.timing import Array
from bench.workloads.floats import Workload, from_x_to_y

RANKS = 2
OPSETS = {"": 17, "ai.tilefuse": 1}


def draw_weight(random: Generator, depth: int, columns: int) -> Array:
    return random.standard_normal((depth, columns), np.float32) / np.float32(np.sqrt(depth))


def sum_over_ranks(x: str, y: str) -> onnx.NodeProto:
    return helper.make_node("AllReduce", [x], [y], domain="ai.tilefuse")


def mlp(rows: int, width: int, hidden: int, folder: Path) -> Workload:
    """For `--tensor-parallel` to work on."""
    random = np.random.default_rng(0)
    up, down = draw_weight(random, width, hidden), draw_weight(random, hidden, width)
    x = random.standard_normal((rows, width), np.float32)
    nodes = [
        helper.make_node("MatMul", ["x", "up"], ["wide"]),
        helper.make_node("Relu", ["wide"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "down"], ["y"]),
    ]
    return from_x_to_y(nodes, {"up": up, "down": down}, x, np.maximum(x @ up, 0) @ down, {"": 17}, folder)


def product(rows: int, depth: int, columns: int, folder: Path, summed: bool = False) -> Workload:
    random = np.random.default_rng(0)
    weight, x = draw_weight(random, depth, columns), random.standard_normal((rows, depth), np.float32)
    nodes = [helper.make_node("MatMul", ["x", "weight"], ["part" if summed else "y"])]
    if summed:
        nodes.append(sum_over_ranks("part", "y"))
    return from_x_to_y(nodes, {"weight": weight}, x, x @ weight * (RANKS if summed else 1), OPSETS, folder)


def all_reduce(elements: int, folder: Path) -> Workload:
    x = np.random.default_rng(0).standard_normal(elements, np.float32)
    return from_x_to_y([sum_over_ranks("x", "y")], {}, x, RANKS * x, OPSETS, folder)
