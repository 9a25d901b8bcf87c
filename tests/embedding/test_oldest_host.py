"""The plugin in a C++ program, on the oldest ONNX Runtime that it supports."""

import subprocess

from tilefuse import ort_plugin_path


def test_a_model_with_nested_graphs(save_model, tmp_path):
    model = save_model("""(float[2] x) => (float[2] y) <float zero = {0}> {
        sum = ReduceSum<keepdims = 0>(x)  is_positive = Greater(sum, zero)
        chosen = If<then_branch = a () => (float[2] p) { p = Relu(x) },
                    else_branch = b () => (float[2] q) { q = Neg(x) }>(is_positive)
        y = Add(chosen, x) }""")
    assert subprocess.check_output(["onnxruntime_host", ort_plugin_path(), model], cwd=tmp_path) == b"-1 4\n"
