"""Scalar functions over the whole of float32, operations on bits, and the forms of opset 6."""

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


@pytest.mark.parametrize(
    ("node", "opset", "complaint"),
    [
        ("Add(x, b)", 6, "second operand"),
        ("Add<broadcast = 1>(b, x)", 6, "does not broadcast"),
        ("Add<broadcast = 1>(x, b)", 7, "'broadcast' is not supported"),
        ("Gemm(x, x, b)", 6, "addend"),
        ("Dropout(x)", 6, "training mode"),
        ("Celu<alpha = 0.0>(x)", 12, "alpha is 0"),
        ("BitCast<to = 7>(x)", 26, "differ in width"),
        ("BitwiseNot(x)", 18, "does not take float32"),
    ],
)
def test_a_refusal(build, node, opset, complaint):
    tensors = {"x": np.ones((3, 3), np.float32), "b": np.ones(3, np.float32)}
    assert complaint in in_opset(build(f"y = {node}", tensors), opset).refusal()
