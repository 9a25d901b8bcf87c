"""Models in memory, `InferenceSession`, the ONNX Backend and plugins."""

import types
import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest
import tilefuse
import tilefuse.backend
from tilefuse import InferenceSession, NodeArg

from tests.python.common import EXPORTS, ROOT, python, raises

TEXT = """<ir_version: 10, opset_import: ["" : 21]>
model (float[n, ?] x, int64[2] order) => (y, z) <float[1] w = {10}> { y = Add(x, w)  z = Gather(y, order) }"""
X = np.float32([[1], [2]])


@pytest.fixture
def proto():
    return onnx.parser.parse_model(TEXT)


def test_every_form_of_a_model_gives_one_plan(tmp_path):
    path = EXPORTS / "bert.onnx"
    content = path.read_bytes()
    plans = set()
    for model in (path, str(path), content, bytearray(content), memoryview(content), onnx.load(path)):
        tilefuse.compile(model).save(tmp_path / "model.plan")
        plans.add((tmp_path / "model.plan").read_bytes())
    assert len(plans) == 1
    with raises("invalid_argument", "the model is a int"):
        tilefuse.compile(3)
    with raises("invalid_model", "the model: it is empty"):
        tilefuse.compile(b"")


def test_external_data_needs_its_folder(proto, tmp_path):
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([10]), "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    content = (tmp_path / "m.onnx").read_bytes()
    with raises("invalid_argument", "'w.bin', but there is no folder"):
        tilefuse.compile(content)
    session = InferenceSession(content, data_folder=tmp_path)
    assert session.run(["y"], {"x": X, "order": [1, 0]})[0].tolist() == [[11], [12]]


def test_an_inference_session_has_the_usual_calls(proto, tmp_path):
    tilefuse.compile(proto).save(tmp_path / "m.plan")
    options = types.SimpleNamespace(intra_op_num_threads=1)
    for model in (proto, tmp_path / "m.plan"):
        session = InferenceSession(model, options, providers=["CPUExecutionProvider"])
        assert session.get_inputs() == [
            NodeArg("x", "tensor(float)", ["n", None]),
            NodeArg("order", "tensor(int64)", [2]),
        ]
        assert [output.name for output in session.get_outputs()] == ["y", "z"]
        feed = {"x": X, "order": [1, 0]}
        assert [one.tolist() for one in session.run(None, feed)] == [[[11], [12]], [[12], [11]]]
        assert [one.tolist() for one in session.run(["z"], feed)] == [[[12], [11]]]


def test_an_inference_session_explains_mistakes(proto):
    session = InferenceSession(proto)
    with raises("invalid_argument", "no output 'w'"):
        session.run(["w"], {"x": X, "order": [0, 0]})
    with raises("invalid_argument", "'order' is not an array"):
        session.run(None, {"x": X, "order": [0, [0]]})
    with raises("invalid_argument", "missing inputs: 'order'"):
        session.run(None, {"x": X})
    with raises("invalid_argument", "takes no fuse"):
        InferenceSession(tilefuse.compile(proto), fuse=False)


def test_onnxs_own_runner_drives_the_backend():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # From making its cases.
        runner = onnx.backend.test.BackendTest(tilefuse.backend).include(
            r"^test_(conv|topk|lstm|if_cpu|cast_FLOAT_to)"
        )
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(runner.test_cases["OnnxBackendNodeModelTest"]).run(
        result
    )
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) > 30


def test_the_backend_runs_a_node_and_knows_its_limits(proto):
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert tilefuse.backend.run_node(node, [X, X.T])["c"].tolist() == [[0, -1], [1, 0]]
    assert tilefuse.backend.is_compatible(proto)
    assert not tilefuse.backend.is_compatible(proto, "CUDA:0")
    proto.graph.node[0].op_type = "Unheard"
    assert not tilefuse.backend.is_compatible(proto)


def test_a_plugin_serves_python(gate_plugin):
    code = f"""
import tilefuse
tilefuse.load_plugin({str(gate_plugin)!r})
print(tilefuse.InferenceSession("models/gate.onnxtxt").run(None, {{"x": [[3, 0]]}})[0])"""
    assert python("-c", code, cwd=ROOT)[0] == "[[1.5]]\n"


def test_the_package_runs_the_command():
    assert python("-m", "tilefuse", "--version")[0].startswith(f"tilefuse {tilefuse.__version__}\n")


def test_after_a_fork_one_rank_runs_and_several_say_why_not():
    code = """
import os, numpy, tilefuse
inputs = {"x": numpy.ones((1, 2, 256), "f"), "mask": numpy.ones((1, 2), int)}
plans = [tilefuse.compile("models/encoder_layer.onnxtxt", tensor_parallel=ranks) for ranks in (1, 2)]
one, two = map(tilefuse.Session, plans)
before = [one.run(inputs)["y"], two.run(inputs)["y"]]
if os.fork() == 0:
    try:
        two.run(inputs)
    except tilefuse.Error as error:
        print("fork" in str(error))
    del two
    after = [one.run(inputs)["y"], tilefuse.Session(plans[1]).run(inputs)["y"]]
    print(numpy.array_equal(before, after), flush=True)
    os._exit(0)
os.wait()"""
    assert python("-c", code, cwd=ROOT)[0] == "True\nTrue\n"


def test_a_fork_may_come_while_the_workers_are_falling_asleep():
    """They hold a lock then. Each child is forked a little longer after a run, and the alarm ends a hang."""
    code = """
import os, signal, time, numpy, tilefuse
inputs = {"x": numpy.ones((1, 2, 256), "f"), "mask": numpy.ones((1, 2), int)}
session = tilefuse.Session(tilefuse.compile("models/encoder_layer.onnxtxt"))
for turn in range(900):
    before = session.run(inputs)["y"]
    moment = time.perf_counter() + turn % 300 * 1e-6
    while time.perf_counter() < moment:
        pass
    if os.fork() == 0:
        signal.alarm(60)
        after = session.run(inputs)["y"]
        del session
        os._exit(not numpy.array_equal(before, after))
    assert os.wait()[1] == 0"""
    python("-c", code, cwd=ROOT)


def test_a_child_quantizes_as_its_parent_does():
    code = """
import os, numpy, tilefuse
inputs = {"x": numpy.ones((1, 2, 256), "f"), "mask": numpy.ones((1, 2), int)}
def answer(quantize):
    plan = tilefuse.compile("models/encoder_layer.onnxtxt", quantize=quantize)
    return tilefuse.Session(plan).run(inputs)["y"]
exact, before = answer(None), answer("int4")
if os.fork() == 0:
    print(numpy.array_equal(before, answer("int4")), numpy.array_equal(before, exact), flush=True)
    os._exit(0)
os.wait()"""
    assert python("-c", code, cwd=ROOT)[0] == "True False\n"
