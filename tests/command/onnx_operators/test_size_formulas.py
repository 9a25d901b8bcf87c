"""Deep shape arithmetic on symbolic sizes compiles, and its plan loads again."""

import json

import numpy as np
import pytest

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "three": [3],
    "seven": [7],
    "end": [2**63 - 1],
    "flat": [-1],
    "rows": [-1, 7],
}


@pytest.fixture
def chain(build):
    """In a layer, `@` stands for its own number and `IN` for its input. It ends in `x@`."""

    def compile_chain(layer, count, x, shape=("n",), **tensors):
        nodes = " ".join(layer.replace("IN", f"x{i}").replace("@", str(i + 1)) for i in range(count))
        tensors |= {name: np.int64(value) for name, value in CONSTANTS.items()}
        model = build(nodes, tensors | {"x0": x}, "x0", f"x{count}", {"x0": shape})
        model.compile()
        return model

    return compile_chain


def output_shape(model):
    return json.loads(model.tilefuse("inspect", "model.plan", "--json").stdout)["outputs"][0]["shape"]


def test_rolls(chain):
    layer = """back@ = Slice(IN, three, end)  front@ = Slice(IN, zero, three)
        rolled@ = Concat<axis = 0>(back@, front@)  x@ = Neg(rolled@)"""
    x = np.arange(50, dtype=np.float32)
    model = chain(layer, 40, x)
    np.testing.assert_array_equal(model.run_plan(), np.roll(x, -120))
    np.testing.assert_array_equal(model.run_plan(x0=x[:2]), x[:2])
    assert len(output_shape(model)[0]) < 40


def test_padding_to_a_window_and_cropping_again(chain):
    layer = """length@ = Shape(IN)  over@ = Mod(length@, seven)  short@ = Sub(seven, over@)
        extra@ = Mod(short@, seven)  pads@ = Concat<axis = 0>(zero, extra@)  padded@ = Pad(IN, pads@)
        windows@ = Reshape(padded@, rows)  worked@ = Neg(windows@)  joined@ = Reshape(worked@, flat)
        x@ = Slice(joined@, zero, length@)"""
    x = np.arange(33, dtype=np.float32)
    model = chain(layer, 20, x)
    np.testing.assert_array_equal(model.run_plan(), x)
    assert output_shape(model) == ["n"]


def test_halvings_with_same_padding_worked_out_from_the_shape(chain):
    layer = """length@ = Shape<start = 2>(IN)  up@ = Add(length@, one)  count@ = Div(up@, two)
        last@ = Sub(count@, one)  start@ = Mul(last@, two)  reach@ = Add(start@, three)
        beyond@ = Sub(reach@, length@)  total@ = Max(beyond@, zero)  before@ = Div(total@, two)
        after@ = Sub(total@, before@)  pads@ = Concat<axis = 0>(zero, zero, before@, zero, zero, after@)
        padded@ = Pad(IN, pads@)  x@ = Conv<strides = [2]>(padded@, w)"""
    x = expected = np.random.default_rng(0).standard_normal(5001, np.float32)
    w = np.float32([0.2, 0.5, 0.3])
    for _ in range(11):
        expected = np.correlate(np.pad(expected, (len(expected) % 2, 1)), w)[::2]
    model = chain(layer, 11, x[None, None], (1, 1, "n"), w=w[None, None], two=np.int64([2]))
    np.testing.assert_allclose(model.run_plan()[0, 0], expected, rtol=1e-4, atol=1e-6)


def test_a_formula_that_nothing_simplifies(chain):
    layer = """length@ = Shape(IN)  third@ = Div(length@, three)  part@ = Div(length@, seven)
        front@ = Slice(IN, zero, third@)  back@ = Slice(IN, third@, end)  rest@ = Slice(back@, part@, end)
        again@ = Slice(IN, zero, part@)  x@ = Concat<axis = 0>(rest@, one_more, again@, front@)"""
    x = expected = np.arange(30, dtype=np.float32)
    for _ in range(60):
        third, part = len(expected) // 3, len(expected) // 7
        expected = np.concatenate([expected[third + part :], [-1], expected[:part], expected[:third]])
    np.testing.assert_array_equal(chain(layer, 60, x, one_more=np.float32([-1])).run_plan(), expected)


@pytest.mark.parametrize("rows", [0, 2])
def test_an_empty_input_of_concat_counts_only_beside_inputs_as_empty(build, random, rows):
    x, empty = random.standard_normal((rows, 3), np.float32), np.zeros((0, 8), np.float32)
    model = build(
        "y = Concat<axis = 1>(x, empty)", {"x": x, "empty": empty}, "x empty", "y", {"x": ["m", "n"]}
    )
    np.testing.assert_array_equal(model.run(), x if rows else np.concatenate([x, empty], 1), strict=True)
