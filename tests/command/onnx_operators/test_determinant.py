"""Det against NumPy's."""

import numpy as np
import pytest

from tests.command.operators import assert_close, symbolic


@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 4, 4), (2, 33, 33), (2, 0, 0), (0, 3, 3)])
def test_it_agrees_with_numpy(build, random, shape):
    tensors = {"x": random.standard_normal(shape, np.float32)}
    model = build("y = Det(x)", tensors, shapes=symbolic(tensors, "x"))
    assert_close(model.run(), np.asarray(np.linalg.det(tensors["x"].astype(float)), np.float32), 1e-6)


def test_pivots_that_are_zero_huge_or_nan(build):
    x = np.array([np.eye(4)[[1, 0, 2, 3]], np.ones((4, 4)), np.diag([1e200, 1e200, 1e-200, 1e-200])])
    x = np.concatenate([x, [np.diag([0, 1, 1, np.nan])]])
    assert_close(build("y = Det(x)", {"x": x}).run(), np.array([-1, 0, 1, np.nan]), 1e-12)


@pytest.mark.parametrize(("shape", "complaint"), [((2, 3), "not square"), ((3,), "no matrices")])
def test_a_refusal(build, shape, complaint):
    assert complaint in build("y = Det(x)", {"x": np.ones(shape, np.float32)}).refusal()
