"""Scalar functions over the whole of float32, operations on bits, and the oldest and newest forms."""

import numpy as np
import pytest

from tests.command.model import assert_same_bits
from tests.command.operators import assert_close, assert_matches_onnx, in_opset

SPECIAL = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, 6400, 0.7, -0.7])


@pytest.mark.parametrize(
    ("operator", "exact"),
    [
        ("Log", np.log),
        ("Sin", np.sin),
        ("Cos", np.cos),
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
    ],
)
def test_a_vector_form_is_within_a_few_units_in_the_last_place(build, random, operator, exact):
    any_bits = random.integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    near_zeros = np.arange(5000) * np.pi / 2
    x = np.concatenate([SPECIAL, any_bits, near_zeros, random.normal(0, 2, 50_000)], dtype=np.float32)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    actual = build(f"y = {operator}(x)", {"x": x}).run()
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    np.testing.assert_array_max_ulp(actual[is_finite], expected[is_finite], 4)


@pytest.mark.parametrize(
    ("node", "dtype"),
    [
        ("Celu<alpha = -2.0>", np.float32),
        ("Selu", np.float64),
        ("Mish", np.float32),
        ("Shrink<lambd = 1.5, bias = 1.0>", np.int32),
    ],
)
def test_an_activation(build, random, node, dtype):
    assert_matches_onnx(build(f"y = {node}(x)", {"x": random.normal(0, 3, (3, 17)).astype(dtype)}))


def test_a_bit_cast_keeps_the_bits_of_a_strided_input(build, random):
    x = random.integers(0, 2**32, (5, 7), np.uint32).view(np.float32)
    model = in_opset(build("t = Transpose(x) y = BitCast<to = 6>(t)", {"x": x}), 26)
    for flags in [(), ("--reference",)]:
        assert_same_bits(model.run(*flags), x.T.copy().view(np.int32))


def test_a_bit_cast_may_lie_between_computations(build, random):
    x = random.standard_normal((5, 7), np.float32)
    nodes = (
        "a = Neg(x) b = BitCast<to = 6>(a) c = BitwiseAnd(b, mask) d = BitCast<to = 1>(c) y = Transpose(d)"
    )
    model = in_opset(build(nodes, {"x": x, "mask": np.int32([2**31 - 1])}), 26)
    assert_same_bits(model.run(), np.abs(x).T.copy())


def test_opset_6_broadcasts_from_an_axis(build, random):
    tensors = {"x": random.standard_normal((3, 3, 3), np.float32), "b": np.float32([-1, 0, 1])}
    nodes = "y = Greater<broadcast = 1, axis = 0>(x, b) z = Sub<broadcast = 1>(x, b) w = PRelu(x, b)"
    x, b = tensors.values()
    expected = [x > b[:, None, None], x - b, np.where(x < 0, x * b[:, None], x)]
    assert_close(in_opset(build(nodes, tensors, outputs="y z w"), 6).run(), expected)


def test_the_defaults_of_opset_1(build):
    x = np.float32([[-1], [2]])
    model = in_opset(build("y = Selu(x) z = Concat(x, x)", {"x": x}, outputs="y z"), 1)
    assert_close(model.run(), [1.0507 * np.where(x < 0, 1.6732 * np.expm1(x), x), np.hstack([x, x])], 5e-7)


def test_signed_integers_shift_as_in_numpy(build):
    tensors = {"x": np.int8([[-128], [-3], [0], [77]]), "n": np.int8([-1, 0, 1, 7, 8, 127])}
    nodes = 'y = BitShift<direction = "LEFT">(x, n) z = BitShift<direction = "RIGHT">(x, n)'
    x, n = tensors.values()
    assert_close(in_opset(build(nodes, tensors, outputs="y z"), 28).run(), [x << n, x >> n])


def test_a_modulus_of_floats_has_the_divisors_sign(build):
    x, divisors = np.float32([[0], [-0.0], [6], [-6], [2.5], [-2.5]]), np.float32([2, -2, np.inf, -np.inf])
    model = in_opset(build("y = Mod(x, d)", {"x": x, "d": divisors}, "x d"), 28)
    assert_same_bits(model.run(), np.mod(x, divisors))


def test_swiglu(build, random):
    x, b = random.standard_normal((2, 3, 5), np.float32)
    model = in_opset(build("y = SwiGLU<alpha = 1.5>(x, b)", {"x": x, "b": b}), 28)
    assert_close(model.run(), x / (1 + np.exp(-1.5 * x)) * b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("mode", "powers"), [("up", [4, 8, 8, 8, 8]), ("nearest", [4, 4, 4, 8, 8]), ("down", [4, 4, 4, 4, 4])]
)
def test_a_cast_to_e8m0_rounds_and_saturates_as_it_is_told(build, dtype, mode, powers):
    four, six, eight = dtype([4, 6, 8])
    inside = [four, np.nextafter(four, 9), np.nextafter(six, 0), six, np.nextafter(eight, 0)]
    x = dtype([*inside, 0, 2.0**-130, 1.1 * 2.0**127, np.inf, np.nan])
    nodes = " ".join(
        f'p{i} = Cast<to = 24, round_mode = "{mode}", saturate = {i}>(x) y{i} = Cast<to = 11>(p{i})'
        for i in (0, 1)
    )
    outside = [[np.nan] * 5, [2.0**-127] * 2 + [2.0**127] * 2 + [np.nan]]
    np.testing.assert_array_equal(
        build(nodes, {"x": x}, outputs="y0 y1").run(), [powers + end for end in outside]
    )


@pytest.mark.parametrize(
    ("node", "opset", "complaint"),
    [
        ("Add(x, b)", 6, "second operand"),
        ("Add<broadcast = 1>(b, x)", 6, "does not broadcast"),
        ("Add<broadcast = 1>(x, b)", 7, "'broadcast' is not supported"),
        ("Gemm(x, x, b)", 6, "addend"),
        ("Dropout<ratio = 1.0>(x)", 6, "its ratio must be"),
        ("Relu<consumed_inputs = [0]>(x)", 5, "'consumed_inputs' is not supported"),
        ("SwiGLU(x, b)", 28, "linear input"),
        ("Cast<to = 27>(x)", 28, "floats of 6 bits"),
        ('Cast<to = 24, round_mode = "even">(x)', 28, "round_mode cannot be"),
        ("Celu<alpha = 0.0>(x)", 12, "alpha is 0"),
        ("BitCast<to = 7>(x)", 26, "differ in width"),
        ("BitwiseNot(x)", 18, "does not take float32"),
    ],
)
def test_a_refusal(build, node, opset, complaint):
    tensors = {"x": np.ones((3, 3), np.float32), "b": np.ones(3, np.float32)}
    assert complaint in in_opset(build(f"y = {node}", tensors), opset).refusal()
