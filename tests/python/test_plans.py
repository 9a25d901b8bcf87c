"""Compiling, saving and loading, against the command."""

import importlib.util
import pickle

import numpy as np
import pytest
import tilefuse as package
from tilefuse import Plan, Session, TensorInfo

from tests.python.common import EXPORTS, python, raises

BERT = EXPORTS / "bert.onnx"
CONCAT = """(float[n, 3] x, float[n, 3] bias) => (float[?, 3] y) <float[1, 3] bias = {1, 2, 3}> {
    sum = Add(x, bias)  y = Concat<axis = 0>(sum, sum) }"""


def test_a_plan_describes_itself(compile_graph):
    plan = compile_graph(CONCAT)
    assert plan.inputs == [TensorInfo("x", np.dtype(np.float32), ("n", 3))]
    assert plan.outputs == [TensorInfo("y", np.dtype(np.float32), ("2*n", 3))]
    assert [info.name for info in compile_graph(CONCAT, keep_inputs=["bias"]).inputs] == ["x", "bias"]
    assert (plan.ranks, package.compile(BERT, tensor_parallel=2).ranks) == (1, 2)


def test_a_session_outlives_its_plan_and_the_file(compile_graph, tmp_path):
    path = tmp_path / "é.plan"
    compile_graph(CONCAT).save(str(path))
    session = Session(Plan.load(path))
    path.unlink()
    assert session.run({"x": np.ones((1, 3), np.float32)})["y"].tolist() == [[2, 3, 4]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int7"}, "'quantize': 'int7' is none of 'int8'"),
        ({"activations": "half"}, "'activations': 'half' is none of 'bf16', 'float', 'int8'"),
        ({"kv_type": 16}, "'kv_type': '16' is none of .*'float16'"),
        ({"exclude": "query"}, "exclude is 'query', but must be a list"),
        ({"dims": {"batch_size": 1.5}}, "'dim': '1.5' is not an integer"),
        ({"dims": ["batch_size"]}, "dims is .* must be a mapping"),
        ({"tile": (8, 8)}, "'tile': '8x8' is not three sizes"),
        ({"tensor_parallel": 2**32 + 1}, "'tensor_parallel': 4294967297 is not from 1 to 256"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with raises("invalid_argument", message):
        package.compile(BERT, **options)


def test_errors_have_their_kinds(compile_graph, tmp_path):
    (tmp_path / "junk").write_bytes(b"\xff" * 100)
    with raises("io", "absent"):
        package.compile(tmp_path / "absent\udcff.onnx")
    with raises("invalid_model", "junk"):
        package.compile(tmp_path / "junk")
    with raises("invalid_plan", "junk"):
        Plan.load(tmp_path / "junk")
    with raises("unsupported", "ImageDecoder"):
        compile_graph("(float[2, 2] x) => (float y) { y = ImageDecoder(x) }")
    with raises("invalid_argument", "Plan.load"):
        Plan("model.plan")
    with raises("invalid_argument", "expected a Plan.* str"):
        Session("model.plan")


def test_an_error_can_come_back_from_another_process():
    pickled = pickle.dumps(package.Error("io", "no file"))
    copy = pickle.loads(pickled)
    assert (copy.kind, str(copy)) == ("io", "no file")
    assert b"tilefuse._" not in pickled


def test_importing_needs_no_optional_package():
    loaded, _ = python("-c", "import sys, tilefuse; print(*sys.modules)")
    assert not {"tokenizers", "jinja2", "huggingface_hub", "onnx"} & set(loaded.split())


def test_the_version_is_the_commands(tilefuse):
    assert tilefuse("--version").stdout.splitlines()[0] == f"tilefuse {package.__version__}"


USES = {
    "onnx": "onnx.checker.check_model",
    "onnxruntime": "onnxruntime.InferenceSession",
}


@pytest.mark.parametrize("order", ["{}, tilefuse", "tilefuse, {}"])
@pytest.mark.parametrize("other", USES)
def test_it_shares_a_process_with(other, order):
    if not importlib.util.find_spec(other):
        pytest.skip(f"{other} is not installed")
    use = USES[other]
    code = f"import {order.format(other)}; p = input(); {use}(p); tilefuse.compile(p); {use}(p)"
    python("-c", code, input=bytes(BERT))
