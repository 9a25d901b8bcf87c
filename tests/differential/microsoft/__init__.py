"""Random nodes of com.microsoft, which run in tilefuse and in the runtime that defines them."""

import numpy as np
import onnxruntime
import tilefuse

from tests.differential.microsoft import fused, quantized, transformers  # noqa: F401 (they fill GENERATORS)
from tests.differential.microsoft.draw import GENERATORS, Draw
from tests.differential.trial import summary_of


def generate(operator, seed):
    return GENERATORS[operator](Draw(operator, seed))


def assert_agrees(trial, **options):
    """A float that is rounded to a code may end up one off, but only rarely."""
    model, settings = trial.model.SerializeToString(), onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model, settings).run(None, trial.inputs)
    actual = list(tilefuse.Session(tilefuse.compile(model, **options), threads=1).run(trial.inputs).values())
    assert [(one.dtype, one.shape) for one in actual] == [(one.dtype, one.shape) for one in expected]
    for one, other in zip(trial.specified(actual), trial.specified(expected), strict=True):
        if other.dtype.kind == "f":
            largest = np.abs(other[np.abs(other) < 1e30]).max(initial=0.1)
            np.testing.assert_allclose(one, other, rtol=0, atol=1e-5 * largest)
        elif other.itemsize < 4:
            errors = np.abs(one.astype(int) - other)
            assert errors.max(initial=0) <= 1 and errors.sum() <= 1 + errors.size / 100, errors
        else:
            np.testing.assert_array_equal(one, other)


def failures(operator, seeds):
    for seed in seeds:
        trial = generate(operator, seed)
        try:
            assert_agrees(trial, fuse=seed % 4 != 3)
        except Exception as error:
            yield f"{operator}, seed {seed}: {error}\n{summary_of(trial.model.graph)}"
