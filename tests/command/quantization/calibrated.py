"""Calibrated rounding to integers as docs/quantization.md defines it, in NumPy and float64.

The feedback is in GPTQ's form, with the inverse of the Gram matrix, which the compiler never forms.
"""

import numpy as np
from ml_dtypes import bfloat16

BLOCK = 32
# By bits: the code values that a block's most extreme element is tried at.
TARGETS = {3: np.linspace(-3, -5.25, 16), 4: np.linspace(-6.5, -9.25, 20), 6: np.linspace(-28, -33, 20)}


def hadamard(size):
    block = np.ones((1, 1))
    while len(block) < BLOCK:
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(size // BLOCK), block) / np.sqrt(BLOCK)


def lifted(values):
    return values + max(1e-2 * np.median(values), 1e-5 * values.mean())


def round_block(w, spread, scales, bits):
    """Gives the values, and the errors in the units of the loss."""
    w, values, errors = w.copy(), np.empty_like(w), np.empty_like(w)
    for k in range(len(w)):
        values[k] = np.rint(w[k] / scales).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scales
        errors[k] = (w[k] - values[k]) / spread[k, k]
        w[k:] -= np.outer(spread[k, k:], errors[k])
    return values, errors


def round_with_feedback(w, gram, bits):
    w, spread = w.copy(), np.linalg.cholesky(np.linalg.inv(gram)).T
    for start in range(0, len(w), BLOCK):
        own, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        extremes = np.take_along_axis(w[own], np.abs(w[own]).argmax(axis=0)[None], axis=0)[0]
        candidates = [(extremes / target).astype(bfloat16).astype(float) for target in TARGETS[bits]]
        losses = [
            (round_block(w[own], spread[own, own], scales, bits)[1] ** 2).sum(axis=0) for scales in candidates
        ]
        w[own], errors = round_block(
            w[own], spread[own, own], np.choose(np.argmin(losses, axis=0), candidates), bits
        )
        w[later] -= spread[own, later].T @ errors
    return w


def calibrated(w, x, bits):
    """The weight that the codes stand for, from inputs with no outlying rows."""
    w, x, depth = w.astype(float), x.astype(float), len(w)
    gram = x.T @ x
    diagonal = gram.diagonal().copy()
    squared_correlations = (gram**2 / np.outer(diagonal, diagonal)).sum() - depth
    gram *= max(1 - depth * (depth - 1) / len(x) / squared_correlations, 0)
    gram[np.diag_indices(depth)] = lifted(diagonal) * (1.015 + 0.1 * depth / len(x) + (depth / len(x)) ** 2)
    scales = (w**2).sum(axis=1) ** (1 / 3) / gram.diagonal() ** (1 / 6)
    basis = scales[:, None] * hadamard(depth)
    gram = basis.T @ gram @ basis
    blocks = np.argsort(gram.diagonal().reshape(-1, BLOCK).sum(axis=1))
    order = (BLOCK * blocks[:, None] + np.arange(BLOCK)).ravel()[::-1]
    basis, gram = basis[:, order], gram[np.ix_(order, order)]
    return basis @ round_with_feedback(np.linalg.solve(basis, w), gram, bits)
