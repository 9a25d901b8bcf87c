"""Shapes, axes and bounds that arrive as inputs. One saved plan serves all of their values."""

import itertools

import numpy as np
import pytest

from tests.command.codes import normal

SHAPE = (2, 3, 4)


@pytest.fixture
def x(random):
    return normal(random, SHAPE)


@pytest.fixture
def compiled(build, x):
    """All the integer tensors are inputs, and x has symbolic sizes."""

    def make(nodes, x=x, **integers):
        tensors = {"x": x, **{name: np.array(value) for name, value in integers.items()}}
        model = build(nodes, tensors, " ".join(tensors), shapes={"x": list("abc")})
        model.compile()
        return model

    return make


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_reshape_finds_its_zeros_and_its_minus_one(compiled, x):
    model = compiled("r = Reshape(x, s)  y = Softmax(r)", s=[0, 0, 0])
    for given, shape in ([4, 3, 2], (4, 3, 2)), ([-1, 0, 1], (8, 3, 1)), ([0, 1, -1], (2, 1, 12)):
        weights = np.exp(x.reshape(shape))
        assert_close(model.run_plan(s=np.array(given)), weights / weights.sum(-1, keepdims=True))
    for given, complaint in (
        ([5, 5, 1], "node 'r'"),
        ([-1, -1, 2], "more than one -1"),
        ([-2, 3, 4], "below -1"),
    ):
        assert complaint in model.refusal(s=np.array(given))


def test_slices_with_any_bounds_axes_and_steps(compiled, x, random):
    model = compiled(
        "y = Slice(x, starts, ends, axes, steps)", starts=[0, 0], ends=[1, 1], axes=[0, 1], steps=[1, 1]
    )
    ends_of_int64 = [np.iinfo(np.int64).min, np.iinfo(np.int64).max]
    for _ in range(40):
        axes = random.permutation(3)[:2] - 3 * random.integers(0, 2, 2)
        starts, steps = random.integers(-2, 5, 2), random.choice([-3, -1, 1, 2], 2)
        ends = random.choice([*range(-5, 6), *ends_of_int64], 2)
        index = [slice(None)] * 3
        for axis, *bounds in zip(axes, starts, ends, steps):
            index[axis] = slice(*bounds)
        assert_close(model.run_plan(starts=starts, ends=ends, axes=axes, steps=steps), x[tuple(index)])
    assert "a step is 0" in model.refusal(steps=np.array([1, 0]))


@pytest.mark.parametrize("keeps", [0, 1])
def test_reductions_over_any_axes(compiled, x, keeps):
    model = compiled(f"y = ReduceLogSumExp<keepdims = {keeps}>(x, axes)", axes=[0, 1])
    for axes in itertools.permutations([0, -2, 2], 2):
        assert_close(model.run_plan(axes=np.array(axes)), np.log(np.exp(x).sum(axes, keepdims=bool(keeps))))
    assert "listed twice" in model.refusal(axes=np.array([2, -1]))
    assert "out of range" in model.refusal(axes=np.array([0, 3]))


def test_axes_put_in_and_taken_out(compiled, x):
    model = compiled("u = Unsqueeze(x, added)  y = Squeeze(u, dropped)", added=[0, 1], dropped=[0])
    for added, dropped in ([4, 1], 1), ([-1, 0], -1), ([2, 3], 3):
        actual = model.run_plan(added=np.array(added), dropped=np.array([dropped]))
        assert_close(actual, np.expand_dims(x, added).squeeze(dropped))
    assert "must have size 1" in model.refusal(dropped=np.array([2]))


def test_a_cumulative_sum_along_any_axis(compiled, x):
    model = compiled("y = CumSum(x, axis)", axis=0)
    for axis in range(-3, 3):
        assert_close(model.run_plan(axis=np.array(axis)), x.cumsum(axis))


def test_a_length_that_follows_from_the_data(build):
    nodes = """longest = ReduceMax<keepdims = 0>(x)  steps = Range(zero, longest, half)
               early = Neg(x)  column = Unsqueeze(early, last)  y = Add(column, steps)"""
    tensors = {"x": np.float32([1, 2]), "zero": np.float32(0), "half": np.float32(0.5), "last": np.array([1])}
    model = build(nodes, tensors, outputs="y early")
    for x in np.float32([[1, 2.2], [-1, -3]]):
        y, early = model.run("--repeat", 2, x=x)
        assert_close(y, np.arange(0, x.max(), 0.5) - x[:, None])
        assert_close(early, -x)


def test_the_known_parts_of_a_shape_stay_known(build, x):
    tensors = {"x": x, "n": np.array([5]), "rest": np.array(SHAPE)}
    model = build("s = Concat<axis = 0>(n, rest)  y = Expand(x, s)", tensors, "x n")
    assert model.inspect()["outputs"][0]["shape"][1:] == list(SHAPE)
    assert_close(model.run_plan(), np.broadcast_to(x, (5, *SHAPE)))
    assert "negative" in model.refusal(n=np.array([-5]))
    assert "too large" in model.refusal(n=np.array([2**62]))


def test_a_range_of_large_integers_is_exact(build):
    model = build(
        "y = Range(x, limit, delta)",
        {"x": np.array(2**60), "limit": np.array(2**60 + 7), "delta": np.array(3)},
        "x limit delta",
    )
    assert model.run().tolist() == [2**60, 2**60 + 3, 2**60 + 6]
    assert "delta is 0" in model.refusal(delta=np.array(0))


def test_formulas_stay_short_along_a_chain(build, random):
    slices = " ".join(f"s{i + 1} = Slice(s{i}, start, end)" for i in range(8))
    x = normal(random, (20, 2, 3, 4))
    tensors = {"s0": x, "start": np.array([1]), "end": np.array([-1]), "axes": np.array([3, 1])}
    model = build(
        f"{slices}  y = ReduceSum(s8, axes)", tensors, " ".join(tensors), shapes={"s0": list("abcd")}
    )
    assert_close(model.run(), x[8:-8].sum((1, 3), keepdims=True))
