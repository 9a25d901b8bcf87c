"""ONNX's own evaluator, with its long sums in float64. In float32 their errors depend on the CPU's BLAS."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_gemm import Gemm_7
from onnx.reference.ops.op_matmul import MatMul
from onnx.reference.ops_optimized import Conv


def summing_in_float64(name, op):
    def run(self, *inputs, **attributes):
        if inputs[0].dtype != np.float32:
            return op._run(self, *inputs, **attributes)
        [result] = op._run(self, *(x if x is None else x.astype(float) for x in inputs), **attributes)
        return (result.astype(np.float32),)

    return type(name, (op,), {"_run": run})


SUMS = [summing_in_float64(*pair) for pair in {"Conv": Conv, "Gemm": Gemm_7, "MatMul": MatMul}.items()]


def evaluator_of(model):
    return ReferenceEvaluator(model, new_ops=SUMS)
