"""Weights of 4 bits in blocks of 32, as llama.cpp rounds and stores them."""

from __future__ import annotations

import numpy as np

from bench.workers.timing import Array

BLOCK = 32
ZERO_POINT = 8


def round_to_int4(matrix: Array) -> tuple[Array, Array]:
    """Codes and float16 scales, block by block. As in Q4_0, a block's extreme value gets the code 0."""
    blocks = matrix.reshape(len(matrix), -1, BLOCK)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1)
    scales = (extremes / -ZERO_POINT).astype(np.float16)
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)) + ZERO_POINT
    return codes.clip(0, 15).astype(np.uint8), scales


def ggml_blocks(codes: Array, scales: Array) -> Array:
    """Rows as Q4_0 and MXFP4 store them: each block's scale, then its two halves as low and high nibbles."""
    low, high = np.split(codes, 2, axis=-1)
    scale_bytes = np.ascontiguousarray(scales).view(np.uint8).reshape(*codes.shape[:2], -1)
    return np.concatenate([scale_bytes, low | high << 4], axis=-1).reshape(len(codes), -1)
