"""Compiling, saving and loading, against the command."""

import importlib.util
import pickle

import numpy as np
import pytest
import tilefuse as package
from tilefuse import Plan, Session, TensorInfo

from tests.python.common import DECODER, EXPORTS, python, raises

BERT = EXPORTS / "bert.onnx"
CONCAT = """(float[n, 3] x, float[n, 3] bias) => (float[?, 3] y) <float[1, 3] bias = {1, 2, 3}> {
    sum = Add(x, bias)  y = Concat<axis = 0>(sum, sum) }"""


@pytest.mark.parametrize(
    ("model", "options", "flags"),
    [
        (BERT, {"dims": {"batch_size": 2}}, "--dim batch_size=2"),
        (BERT, {"fuse": False}, "--no-fuse"),
        (BERT, {"tile": (8, 32, 128)}, "--tile 8x32x128"),
        (BERT, {"split_k": 2}, "--split-k 2"),
        (BERT, {"quantize": "int4", "block_size": 64}, "--quantize int4 --block-size 64"),
        (BERT, {"quantize": "int8", "activations": "int8"}, "--quantize int8 --activations int8"),
        (BERT, {"quantize": "int8", "exclude": ["query"]}, "--quantize int8 --exclude query"),
        (BERT, {"tensor_parallel": 2, "comm_turns": 3}, "--tensor-parallel 2 --comm-turns 3"),
        (DECODER, {"paged_kv": True}, "--paged-kv"),
        (DECODER, {"paged_kv": True, "kv_type": "float16"}, "--paged-kv --kv-type f16"),
    ],
)
def test_options_give_the_commands_plan(tilefuse, tmp_path, model, options, flags):
    def saved(**given):
        package.compile(model, **given).save(tmp_path / "ours.plan")
        return (tmp_path / "ours.plan").read_bytes()

    tilefuse("compile", model, "-o", "theirs.plan", *flags.split())
    assert saved(**options) == (tmp_path / "theirs.plan").read_bytes()
    assert saved(**options) != saved(**dict(list(options.items())[:-1]))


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
        ({"quantize": "int3"}, "no weight format 'int3'"),
        ({"activations": "half"}, "activations is 'half', but must be 'float' or 'int8'"),
        ({"kv_type": 16}, "kv_type is 16, but must be 'float32' or 'float16'"),
        ({"exclude": "query"}, "exclude is 'query', but must be a list"),
        ({"dims": {"batch_size": 1.5}}, "dims is .* must be a mapping"),
        ({"tile": (8, 8)}, "must be three integers"),
        ({"tensor_parallel": 2**32 + 1}, "tensor_parallel is 4294967297"),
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
    with raises("unsupported", "Det"):
        compile_graph("(float[2, 2] x) => (float y) { y = Det(x) }")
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


@pytest.mark.parametrize("order", ["{}, tilefuse", "tilefuse, {}"])
@pytest.mark.parametrize("other", ["onnx", "onnxruntime"])
def test_it_shares_a_process_with(other, order):
    if not importlib.util.find_spec(other):
        pytest.skip(f"{other} is not installed")
    use = "onnx.checker.check_model" if other == "onnx" else "onnxruntime.InferenceSession"
    # NumPy brings the environment's libstdc++. Otherwise onnxruntime brings the system's, which may be older.
    code = f"import numpy, {order.format(other)}; p = input(); {use}(p); tilefuse.compile(p); {use}(p)"
    python("-c", code, input=bytes(BERT))
