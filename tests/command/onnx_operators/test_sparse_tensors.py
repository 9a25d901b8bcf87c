"""Sparse initializers and constants become dense ones, or are refused by name."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

VALUES = np.float32([5, 6, 7])


@pytest.fixture(params=["initializer", "constant"])
def with_sparse(request, save_model):
    def save(indices, shape=(2, 3), values=VALUES):
        sparse = helper.make_sparse_tensor(
            numpy_helper.from_array(values, "w"), numpy_helper.from_array(np.array(indices)), shape
        )

        def add(model):
            if request.param == "initializer":
                model.graph.sparse_initializer.append(sparse)
            else:
                model.graph.node.append(helper.make_node("Constant", [], ["w"], "w", sparse_value=sparse))

        return save_model("() => (y) { y = Identity(w) }", add)

    return save


@pytest.mark.parametrize(
    ("indices", "values", "expected"),
    [
        ([1, 2, 4], VALUES, [[0, 5, 6], [0, 7, 0]]),
        ([[0, 1], [1, 2], [1, 0]], VALUES, [[0, 5, 0], [7, 0, 6]]),
        ([], VALUES[:0], [[0, 0, 0], [0, 0, 0]]),
    ],
)
def test_it_becomes_dense(tilefuse, tmp_path, with_sparse, indices, values, expected):
    tilefuse("run", with_sparse(indices, values=values), "-o", ".")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.float32(expected), strict=True)


@pytest.mark.parametrize(
    ("indices", "shape", "complaint"),
    [
        ([0, 1, 6], (2, 3), "index 6 is out of range"),
        ([0, 1, -1], (2, 3), "index -1 is out of range"),
        ([[0, 0], [0, 3], [1, 1]], (2, 3), "index 3 is out of range"),
        ([4, 1, 4], (2, 3), "two values for element 4"),
        ([0, 1], (2, 3), "cannot place 3 values"),
        ([0.0, 1.0, 2.0], (2, 3), "cannot place 3 values"),
        ([0, 1, 2], (2, -3), "negative size"),
        ([0, 1, 2], (2**20, 2**20), "over 2 GB when dense"),
    ],
)
def test_a_refusal(tilefuse, with_sparse, indices, shape, complaint):
    message = tilefuse("inspect", with_sparse(indices, shape), status=1).stderr
    assert complaint in message
    assert "'w'" in message
