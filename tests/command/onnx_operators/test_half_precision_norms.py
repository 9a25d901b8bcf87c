"""Norms that are spelled in steps, on values whose squares or sums are beyond float16."""

import ml_dtypes
import numpy as np
import pytest

SHAPE = (2, 16, 6, 40)
CENTRED = "m = ReduceMean(x, axes)  d = Sub(x, m)"
ROOT = "e = Add(v, eps)  r = Sqrt(e)"


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


def by_rms(x, axes):
    return x / np.sqrt(np.mean(x * x, axes, keepdims=True))


def by_length(x, axes):
    return x / np.sqrt(np.sum(x * x, axes, keepdims=True))


SPELLINGS = {
    "layer norm": (
        f"{CENTRED}  s = Pow(d, two)  v = ReduceMean(s, axes)  {ROOT}  y = Div(d, r)",
        standardized,
    ),
    "centred twice": (
        f"{CENTRED}  s = Mul(d, d)  v = ReduceMean(s, axes)  again = Sub(x, m)  {ROOT}  y = Div(again, r)",
        standardized,
    ),
    "sums and a count": (
        "t = ReduceSum(x, axes)  m = Div(t, count)  d = Sub(x, m)  q = ReduceSumSquare(d, axes) "
        f"v = Div(q, count)  {ROOT}  y = Div(d, r)",
        standardized,
    ),
    "two moments": (
        f"{CENTRED}  s = Mul(x, x)  q = ReduceMean(s, axes)  mm = Mul(m, m) "
        f"v = Sub(q, mm)  {ROOT}  y = Div(d, r)",
        standardized,
    ),
    "rms norm": (f"s = Mul(x, x)  v = ReduceMean(s, axes)  {ROOT}  y = Div(x, r)", by_rms),
    "inverse root": (
        "s = Pow(x, two)  e = Add(s, eps)  v = ReduceMean(e, axes)  r = Pow(v, minus_half)  y = Mul(x, r)",
        by_rms,
    ),
    "axes dropped and restored": (
        f"s = Mul(x, x)  q = ReduceMean<keepdims = 0>(s, axes)  v = Unsqueeze(q, axes) {ROOT}  y = Div(x, r)",
        by_rms,
    ),
    "squares joined": (
        "s = Mul(x, x)  both = Concat<axis = 0>(s, s)  q = ReduceMean(both, axes)  v = Gather(q, pair) "
        f"{ROOT}  y = Div(x, r)",
        by_rms,
    ),
    "squares gathered": (
        "s = Mul(x, x)  picked = Gather(s, pair)  q = ReduceMean(picked, axes) "
        f"a, b = Split<num_outputs = 2>(q)  v = Concat<axis = 0>(a, b)  {ROOT}  y = Div(x, r)",
        by_rms,
    ),
    "a running sum": (
        f"s = Mul(x, x)  q = CumSum(s, one)  v = Div(q, counts)  {ROOT}  y = Div(x, r)",
        lambda x, _: x / np.sqrt(np.cumsum(x * x, 1) / np.arange(1, 17).reshape(16, 1, 1) + 1e-4),
    ),
    "sum of squares": (f"s = Mul(x, x)  v = ReduceSum(s, axes)  {ROOT}  y = Div(x, r)", by_length),
    "clipped length": (
        "n = ReduceL2(x, axes)  c = Clip(n, eps)  shape = Shape(x)  r = Expand(c, shape)  y = Div(x, r)",
        by_length,
    ),
}


def tensors_for(x, axes):
    numbers = {"two": 2, "minus_half": -0.5, "eps": 1e-4, "count": np.prod([x.shape[axis] for axis in axes])}
    numbers["counts"] = np.arange(1, 17).reshape(16, 1, 1)
    integers = {"axes": np.int64(axes), "pair": np.int64([0, 1]), "one": np.int64(1)}
    return {"x": x} | integers | {name: np.array(one, x.dtype) for name, one in numbers.items()}


def large(random, dtype=np.float16):
    return (random.standard_normal(SHAPE) * 9000 + 9000).astype(dtype)


def assert_rounded(actual, expected):
    unit = float(ml_dtypes.finfo(actual.dtype).eps)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=unit, atol=unit * np.abs(expected).mean())


@pytest.mark.parametrize("axes", [(1,), (3,), (2, 3)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_norm_in_steps(build, random, spelling, axes):
    nodes, norm = SPELLINGS[spelling]
    x = large(random)
    model = build(nodes, tensors_for(x, axes), shapes={"x": ["n", 16, "h", 40]})
    for flags in [], ["--no-fuse"]:
        assert_rounded(model.run(*flags), norm(x.astype(float), axes))


def test_the_moments_of_bfloat16_do_not_cancel(build, random):
    x = (random.standard_normal(SHAPE) + 8).astype(ml_dtypes.bfloat16)
    model = build(SPELLINGS["two moments"][0], tensors_for(x, (2, 3)))
    assert_rounded(model.run(), standardized(x.astype(float), (2, 3)))


@pytest.mark.parametrize(
    ("mean", "axes"),
    [
        ("GlobalAveragePool(s)", (2, 3)),
        ("AveragePool<kernel_shape = [1, 40]>(s)", (3,)),
        ("Conv(s, w)", (1,)),
    ],
)
def test_a_mean_by_another_operator(build, random, mean, axes):
    x = large(random)
    tensors = tensors_for(x, axes) | {"w": np.full((1, 16, 1, 1), 1 / 16, np.float16)}
    model = build(f"s = Mul(x, x)  v = {mean}  {ROOT}  y = Div(x, r)", tensors)
    assert_rounded(model.run(), by_rms(x.astype(float), axes))


def test_an_inner_value_may_be_an_output_too(build, random):
    x = large(random)
    y, root = build(SPELLINGS["layer norm"][0], tensors_for(x, (3,)), outputs="y r").run()
    assert_rounded(y, standardized(x.astype(float), 3))
    assert_rounded(root, x.astype(float).std(3, keepdims=True))


def test_a_cast_that_the_model_asks_for_still_rounds(build):
    nodes = "s = Mul(x, x)  v = ReduceSum(s)  h = Cast<to = 10>(v)  y = Sqrt(h)"
    assert build(nodes, {"x": np.float32([300, 400])}).run().tolist() == [np.inf]


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_norm_operators_take_any_float32(build, size):
    nodes = "y = ReduceL2(x, axes)  unit = LpNormalization(x)"
    tensors = {"x": np.float32([[3, -4], [0, 0]]) * np.float32(size), "axes": np.int64([1])}
    y, unit = build(nodes, tensors, outputs="y unit").run()
    np.testing.assert_allclose(y, [[5 * size], [0]], rtol=1e-6)
    np.testing.assert_allclose(unit, [[0.6, -0.8], [0, 0]], rtol=1e-6)
