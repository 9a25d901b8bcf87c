"""Checks of single operators against ONNX's reference evaluator."""

import numpy as np
import onnx

from tests.evaluator import evaluator_of


def in_opset(model, version):
    """The same model, saved with another version of ONNX's own operators."""
    model.proto.opset_import[0].version = version
    onnx.save(model.proto, model.folder / "model.onnx")
    return model


def symbolic(tensors, inputs):
    """`shapes` in which each axis of these inputs is a symbol of its own."""
    return {name: [f"{name}{axis}" for axis in range(tensors[name].ndim)] for name in inputs.split()}


def assert_close(actual, expected, tolerance=1e-5):
    """Of two arrays, or lists of them. Only floats have a tolerance."""
    actual, expected = (one if isinstance(one, (list, tuple)) else [one] for one in (actual, expected))
    for one, other in zip(actual, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(one, other)


def assert_matches_onnx(model, tolerance=1e-5, **inputs):
    expected = evaluator_of(model.proto).run(None, {**model.inputs, **inputs})
    assert_close(model.run(**inputs), [np.asarray(value) for value in expected], tolerance)
