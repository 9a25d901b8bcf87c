"""Operators that choose elements by their values, or put them in places that indices name."""

import numpy as np
import pytest

from tests.command.operators import assert_close, assert_matches_onnx, in_opset, symbolic


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int8])
def test_the_position_of_an_extreme_among_ties_and_nan(build, random, dtype):
    x = random.integers(-3, 3, (5, 19, 3)).astype(dtype)
    if dtype != np.int8:
        x[0, [4, 9], 1] = np.nan
    nodes = """a = ArgMax<axis = 1>(x) b = ArgMin<axis = 1, keepdims = 0>(x)
               c = ArgMax<axis = -2, select_last_index = 1>(x) d = ArgMin<select_last_index = 1>(x)
               e = Hardmax<axis = 1>(x)"""
    assert_matches_onnx(build(nodes, {"x": x}, outputs="a b c d e", shapes=symbolic({"x": x}, "x")))


def test_an_old_hardmax_takes_the_trailing_axes_as_one(build, random):
    x = random.standard_normal((2, 3, 4), np.float32)
    expected = (x == x.max((1, 2), keepdims=True)).astype(np.float32)
    assert_close(in_opset(build("y = Hardmax(x)", {"x": x}), 11).run(), [expected])


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [0, 7, 1001])
def test_top_k_keeps_ties_in_order_and_has_nan_on_top(build, random, largest, count):
    x = random.integers(-50, 50, (1001, 40)).astype(np.float32)
    x[random.random(x.shape) < 0.003] = np.nan
    keys = np.nan_to_num(x, nan=np.inf)
    order = np.argsort(-keys if largest else keys, 0, kind="stable")[:count]
    nodes = f"y, i = TopK<axis = 0, largest = {largest}>(x, k)"
    model = build(nodes, {"x": x, "k": np.int64([count])}, "x k", "y i")
    for flags in [("--threads", 3), ("--reference",)]:
        assert_close(model.run(*flags), [np.take_along_axis(x, order, 0), order])


@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 0, 3)])
@pytest.mark.parametrize("chance", [0, 0.4])
def test_a_count_that_depends_on_the_data(build, random, shape, chance):
    tensors = {"x": np.float32(random.random(shape) < chance) / 4, "c": random.random(3) < 2 * chance}
    nodes = "y = NonZero(x) z = Compress<axis = 0>(x, c)"
    assert_matches_onnx(build(nodes, tensors, "x c", "y z", symbolic(tensors, "x c")))


@pytest.mark.parametrize("shape", [(30, 2), (0, 2)])
@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique(build, random, shape, axis, is_sorted):
    x = random.integers(0, 4, shape)
    values, firsts, groups, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    attributes = f"sorted = {is_sorted}" + ("" if axis is None else f", axis = {axis}")
    model = build(f"a, b, c, d = Unique<{attributes}>(x)", {"x": x}, "x", "a b c d", {"x": ["n", 2]})
    expected = [values[order], firsts[order], np.argsort(order)[groups.ravel()], counts[order]]
    assert_close(model.run(), expected)


@pytest.mark.parametrize(("centered", "limit"), [(0, 2**63 - 1), (1, 3)])
def test_non_max_suppression(build, random, centered, limit):
    tensors = {
        "x": random.random((2, 40, 4), np.float32),
        "scores": random.random((2, 3, 40), np.float32),
        "limit": np.int64([limit]),
        "overlap": np.float32([0.2]),
        "least": np.float32([0.4]),
    }
    nodes = f"y = NonMaxSuppression<center_point_box = {centered}>(x, scores, limit, overlap, least)"
    assert_matches_onnx(build(nodes, tensors, "x scores", shapes=symbolic(tensors, "x scores")))


def test_an_empty_threshold_is_an_omitted_one(build):
    tensors = {"x": np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), "scores": np.float32([[[-2, -1]]])}
    tensors |= {"limit": np.int64([5]), "none": np.float32([])}
    y = build("y = NonMaxSuppression(x, scores, limit, none, none)", tensors).run()
    assert y.tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max"])
def test_scatter_elements_with_fewer_indices_than_data(build, random, reduction):
    tensors = {
        "x": random.standard_normal((3, 5), np.float32),
        "i": random.integers(-5, 5, (2, 7), np.int32),
        "u": random.standard_normal((2, 7), np.float32),
    }
    nodes = f'y = ScatterElements<axis = 1, reduction = "{reduction}">(x, i, u)'
    assert_matches_onnx(build(nodes, tensors, "x i u", shapes=symbolic(tensors, "x i u")))


@pytest.mark.parametrize(
    "node",
    [
        "ReverseSequence<time_axis = 0, batch_axis = 1>(x, n)",
        "ReverseSequence<time_axis = 1, batch_axis = 0>(x, n)",
        'TensorScatter<mode = "circular", axis = 1>(x, x, n)',
        "OneHot<axis = 0>(n, depth, pair)",
        "CumProd<exclusive = 1, reverse = 1>(x, depth)",
    ],
)
def test_symbolic_sizes(build, random, node):
    tensors = {
        "x": random.standard_normal((4, 4, 3), np.float32),
        "n": np.int64([4, 1, 2, 3]),
        "depth": np.array(2),
        "pair": np.float32([5, 7]),
    }
    model = in_opset(build(f"y = {node}", tensors, "x n", shapes=symbolic(tensors, "x n")), 26)
    if node.startswith("OneHot"):  # The reference evaluator wraps an index that is out of range.
        assert_close(model.run(), [np.float32([[5, 5, 5, 5], [5, 7, 5, 5]])])
    else:
        assert_matches_onnx(model)


@pytest.mark.parametrize(
    ("node", "n", "complaint"),
    [
        ("y, i = TopK(x, n)", [4], "more elements than the axis has"),
        ("y, i = TopK(x, n)", [-1], "negative"),
        ("y = ReverseSequence(x, n)", [1, 3, 1], "out of range"),
        ("y = ReverseSequence(x, n)", [1, -1, 1], "out of range"),
        ("y = TensorScatter<axis = 1>(x, x, n)", [0, 1], "out of range"),
        ("y = ScatterElements(x, n, x)", [[0, 0, 0], [0, 2, 0]], "out of range"),
        ("y = Compress(x, n)", [1, 0], "not a vector of bools"),
    ],
)
def test_a_refusal(build, node, n, complaint):
    assert complaint in build(node, {"x": np.ones((2, 3), np.float32), "n": np.int64(n)}, "x n").refusal()
