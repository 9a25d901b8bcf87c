"""Work that is measured at one size and at ten times that, to see how time and memory grow."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import helper

from bench.workloads.floats import Workload, from_x_to_y

HEADS, HEAD_SIZE = 4, 64


def self_attention(tokens: int, folder: Path) -> Workload:
    x = np.random.default_rng(0).standard_normal((1, HEADS, tokens, HEAD_SIZE), np.float32)
    scale = np.array(1 / HEAD_SIZE, np.float32)
    nodes = [
        helper.make_node("Transpose", ["x"], ["keys"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["x", "keys"], ["scores"]),
        helper.make_node("Mul", ["scores", "scale"], ["scaled"]),
        helper.make_node("Softmax", ["scaled"], ["weights"]),
        helper.make_node("MatMul", ["weights", "x"], ["y"]),
    ]
    y = np.empty_like(x)
    for head, rows in enumerate(x[0]):
        weights = np.exp(rows @ rows.T * scale)
        y[0, head] = weights @ rows / weights.sum(axis=-1, keepdims=True)
    return from_x_to_y(nodes, {"scale": scale}, x, y, {"": 17}, folder)
