"""What the tests of --tensor-parallel share."""

import numpy as np

from tests.command.codes import normal
from tests.command.model import collectives
from tests.evaluator import evaluator_of

REDUCE, GATHER = "MatMulAllReduce", "AllGather"


def weight(random, depth, columns, dtype="float32"):
    """It keeps values of order 1 so."""
    return (normal(random, (depth, columns)) / np.sqrt(depth)).astype(dtype)


def reference(model, **inputs):
    """By ONNX's own evaluator, in the form that `Model.run` gives."""
    results = evaluator_of(model.proto).run(None, {**model.inputs, **inputs})
    return results if len(results) > 1 else results[0]


def assert_matches(actual, expected):
    """Allows for a few layers of float32 sums in another order, on values of order 1."""
    if not isinstance(expected, list):
        actual, expected = [actual], [expected]
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-5, strict=True)


def shard(model, ranks, *flags):
    """Saves the sharded plan. Gives its collectives, and each rank's share of the unsharded weights."""
    whole = model.inspect(*flags)
    report = model.inspect("--tensor-parallel", ranks, *flags)
    assert (report["inputs"], report["outputs"]) == (whole["inputs"], whole["outputs"])
    assert report["ranks"] == len(report["rank_weight_bytes"]) == ranks
    return collectives(report), np.array(report["rank_weight_bytes"]) / whole["weight_bytes"]


def assert_shared_out(shares, most):
    """No rank has more than `most`, and next to nothing is held twice. Biases and padding may add 2%."""
    assert shares.max() <= most + 0.02
    assert 0.99 <= shares.sum() <= 1 + 0.02 * len(shares)


def replicated(printed):
    """The section on what `compile` left whole."""
    assert "\nReplicated" in f"\n{printed}"
    return printed[printed.index("Replicated") :]
