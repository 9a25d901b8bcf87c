"""A Relu or LeakyRelu that a product applies in its registers gives what the separate step would."""

import numpy as np
import pytest

from tests.command.codes import assert_same

RECTIFIERS = {
    "Relu(sum)": lambda x: np.maximum(x, 0),
    "LeakyRelu<alpha = 0.25>(sum)": lambda x: np.where(x < 0, x / 4, x),
    "LeakyRelu<alpha = -2.0>(sum)": lambda x: np.where(x < 0, -2 * x, x),
    "LeakyRelu<alpha = 0.0>(sum)": lambda x: np.where(x < 0, 0 * x, x),
    "Max(sum, three)": lambda x: np.maximum(x, 3),
    "Clip(sum, minus_five, three)": lambda x: np.clip(x, -5, 3),
}
BOUNDS = {"three": np.float32(3), "minus_five": np.float32(-5)}


def whole_numbers(random, *shape):
    """Their sums are exact in any order."""
    return random.integers(-3, 4, shape).astype(np.float32)


def residual(random, *shape):
    values = whole_numbers(random, *shape)
    values.flat[random.choice(values.size, 9, replace=False)] = [np.nan, np.inf, -np.inf] * 3
    return values


@pytest.mark.parametrize("columns", [80, 83])
@pytest.mark.parametrize("rectifier", RECTIFIERS)
def test_after_a_matmul(build, random, rectifier, columns):
    x, w, b = (whole_numbers(random, *shape) for shape in [(29, 700), (700, columns), (columns,)])
    r = residual(random, 29, columns)
    nodes = f"p = MatMul(x, w)  biased = Add(p, b)  sum = Add(biased, r)  y = {rectifier}"
    model = build(nodes, {"x": x, "w": w, "b": b, "r": r, **BOUNDS}, "x r")
    with np.errstate(invalid="ignore"):
        assert_same(model.run(), RECTIFIERS[rectifier](x @ w + b + r))


@pytest.mark.parametrize("groups", [1, 2, 160])
@pytest.mark.parametrize("rectifier", RECTIFIERS)
def test_between_two_convolutions(build, random, rectifier, groups):
    """There the channels lie last. The second one only passes each value on."""
    x, w, b = (whole_numbers(random, *shape) for shape in [(2, 160, 61), (160, 160 // groups, 3), (160,)])
    r = residual(random, 2, 61, 160)
    nodes = f"""p = Conv<group = {groups}, pads = [1, 1]>(x, w, b)  t = Transpose<perm = [0, 2, 1]>(r)
                sum = Add(p, t)  rectified = {rectifier}  y = Conv<group = 160>(rectified, ones)"""
    tensors = {"x": x, "w": w, "b": b, "r": r, "ones": np.ones((160, 1, 1), np.float32), **BOUNDS}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, axis=2)
    sums = np.einsum(
        "ngcpt,gmct->ngmp", windows.reshape(2, groups, -1, 61, 3), w.reshape(groups, 160 // groups, -1, 3)
    ).reshape(x.shape)
    with np.errstate(invalid="ignore"):
        expected = RECTIFIERS[rectifier](sums + b[:, None] + r.transpose(0, 2, 1))
    np.testing.assert_array_equal(build(nodes, tensors, "x r").run(), expected)
