"""ONNX's own evaluator, and how far from it a right answer may be."""

import math
import warnings

import ml_dtypes
import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

# These move values, or choose among them, and so never round.
EXACT = {"Transpose", "Slice", "Concat", "Neg", "Abs", "Relu", "Max", "Where"}
SUMS = {"MatMul", "Gemm", "Conv", "ReduceMean", "BatchNormalization", "Erf"}
FLOATS = [np.dtype(one) for one in (np.float32, np.float16, ml_dtypes.bfloat16)]
SHADOWS, MARGIN = 4, 12


def evaluator_of(case):
    class AllReduce(OpRun):
        op_domain = "ai.tilefuse"

        def _run(self, x, op):
            return (
                {"sum": x * case.ranks, "max": x, "prod": x**case.ranks}[op],
            )  # All ranks have one input.

    class Erf(OpRun):
        """The evaluator's own fails on an empty tensor."""

        op_domain = ""

        def _run(self, x):
            return (np.reshape([math.erf(one) for one in x.flat], x.shape).astype(x.dtype),)

    return ReferenceEvaluator(case.model, new_ops=[AllReduce, Erf])


def magnitude(array):
    finite = np.abs(array[np.isfinite(array)].astype(float))
    return finite[finite < 6e4].max(initial=0)  # Larger ones are masks.


def disturbed(node, inputs, result, random):
    """The result as another order of operations might round it."""
    if node.op_type in EXACT or result.dtype not in FLOATS:
        return result
    wide = result.astype(float)
    size = np.abs(wide)
    if node.op_type in SUMS:  # Terms may cancel.
        size = size + max(magnitude(wide), magnitude(inputs[0]) / 4)
    noisy = wide + size * float(ml_dtypes.finfo(result.dtype).eps) * random.choice([-1, 1], wide.shape)
    return np.where(np.isfinite(wide) & (np.abs(wide) < 6e4), noisy, wide).astype(result.dtype)


def values_of(evaluator, inputs, random=None):
    values = {**evaluator.rt_inits_, **inputs}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for node in evaluator.rt_nodes_:
            operands = [values[name] for name in node.input]
            [result] = node.run(*operands)
            values[node.output[0]] = disturbed(node, operands, result, random) if random else result
    return values


class Oracle:
    """A value's tolerance follows from runs in which every node is off by one rounding.

    So it is wide where the graph amplifies errors, as a norm of nearly equal values does, and nowhere else.
    """

    def __init__(self, case):
        evaluator, random = evaluator_of(case), np.random.default_rng(0)
        self.values = values_of(evaluator, case.inputs)
        self.shadows = [values_of(evaluator, case.inputs, random) for _ in range(SHADOWS)]

    def objection(self, name, actual):
        expected = self.values[name]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        unit = float(ml_dtypes.finfo(expected.dtype).eps)
        actual, expected = actual.astype(float), expected.astype(float)
        shadows = np.array([shadow[name] for shadow in self.shadows], float)
        with np.errstate(invalid="ignore"):
            spread = np.nan_to_num(np.abs(shadows - expected), nan=0, posinf=0)
            # Whether infinity times a rounded value is NaN, or which sign it has, may hang on that rounding.
            is_settled = (np.isclose(shadows, expected, atol=1e30, equal_nan=True)).all(axis=0)
        tolerance = MARGIN * spread[:, np.abs(expected) < 6e4].max(initial=0) + 1e-7
        is_wrong = is_settled & ~np.isclose(
            actual, expected, rtol=MARGIN * unit, atol=tolerance, equal_nan=True
        )
        if not is_wrong.any():
            return None
        index = tuple(map(int, np.argwhere(is_wrong)[0]))
        return f"{name}{list(index)} is {actual[index]}, not {expected[index]} ± {tolerance:.2g}"
