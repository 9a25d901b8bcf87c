"""Each peer brings libraries that tilefuse needs too, and the order of imports must not matter."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("is_first", [True, False])
def test_beside(save_model, tmp_path, peer, is_first):
    model = save_model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    names = f"{peer}, tilefuse" if is_first else f"tilefuse, {peer}"
    program = f"""import {names}, numpy
[y] = tilefuse.InferenceSession({model!r}).run(None, {{"x": numpy.ones(1 << 20, "float32")}})
print(int(y.sum()))"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == f"{-1 << 20}\n"
    )
