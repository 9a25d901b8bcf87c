"""The plugin inside ONNX Runtime, against ONNX Runtime alone."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tilefuse

from models import speech
from models.fetch import MINILM, fetch_model
from tests.real.peer import open_peer
from tools import onnx_suite

NAME = "TilefuseExecutionProvider"


@pytest.fixture(scope="module")
def host():
    """Makes a session with the plugin. Its options are the provider's."""
    onnxruntime.register_execution_provider_library("tilefuse", tilefuse.ort_plugin_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]

    def make(model, profile=None, **provider_options):
        options = onnxruntime.SessionOptions()
        options.add_provider_for_devices(devices, provider_options)
        options.log_severity_level = 4
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile / "profile")
        return onnxruntime.InferenceSession(model, options, enable_fallback=False)

    return make


def steps_of(session):
    """How often tilefuse and each of the host's own operators have run."""
    events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    return Counter("tilefuse" if kernel["provider"] == NAME else kernel["op_name"] for kernel in kernels)


def parsed(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> m {graph}').SerializeToString()


def assert_agrees(session, model, inputs, tolerance=1e-4):
    for actual, expected in zip(session.run(None, inputs), open_peer(model).run(None, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def test_minilm_is_one_partition(host, tmp_path):
    model = fetch_model(MINILM)
    session = host(model, tmp_path)
    for sizes in (1, 128), (3, 17):
        assert_agrees(session, model, tokens(*sizes))
    assert steps_of(session) == {"tilefuse": 2}


def test_options_reach_the_compiler(host):
    model, inputs = fetch_model(MINILM), tokens(1, 32)
    [exact] = open_peer(model).run(None, inputs)
    [rounded] = host(model, quantize="int8", activations="int8", threads="1").run(None, inputs)
    assert 1e-3 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05
    for options, complaint in (
        ({"quantise": "int8"}, "no option 'quantise'"),
        ({"threads": "x"}, "not an integer"),
    ):
        with pytest.raises(Exception, match=complaint):
            host(model, **options)


def test_the_host_runs_what_tilefuse_lacks(host, tmp_path):
    model = parsed("""(float[n, 2, 2] x) => (float[n] y, float[n, 2, 2] square) <int64[2] axes = {1, 2}> {
        square = MatMul(x, x)  det = Det(square)  sums = ReduceSum<keepdims = 0>(square, axes)
        y = Mul(det, sums) }""")
    session = host(model, tmp_path)
    assert_agrees(session, model, {"x": np.random.default_rng(0).standard_normal((5, 2, 2), np.float32)})
    assert steps_of(session) == {"tilefuse": 2, "Det": 1}


def test_axes_of_one_name_may_differ_and_an_initializer_may_be_overridden(host):
    model = parsed("(float[n] a, float[n] b, float[1] w) => (float[?] y) <float[1] w = {2}> "
                   "{ both = Concat<axis = 0>(a, b)  y = Mul(both, w) }")  # fmt: skip
    session, inputs = host(model), {"a": np.float32([1]), "b": np.float32([2, 3])}
    assert session.run(None, inputs)[0].tolist() == [2, 4, 6]
    assert session.run(None, inputs | {"w": np.float32([-1])})[0].tolist() == [-1, -2, -3]


def test_a_stale_shape_does_not_bind_and_an_exclusion_needs_one_match(host):
    model = parsed("""(float[n, 2, 2] x) => (float[?] y) <float[1] det, float[2, 2] w = {1, 2, 3, 4}> {
        [first] p = MatMul(x, w)  det = Det(p)  y = Relu(det) }""")
    inputs = {"x": np.random.default_rng(0).standard_normal((5, 2, 2), np.float32)}
    assert_agrees(host(model, quantize="int4", exclude="first"), model, inputs)
    with pytest.raises(Exception, match="no node matches the exclusion 'second'"):
        host(model, quantize="int4", exclude="first,second")


def test_noise_is_new_in_each_run_and_a_squeeze_may_change_its_rank(host):
    session = host(
        parsed("(float[n, 3] x) => (float[] y) { r = RandomNormalLike(x)  s = Add(x, r)  y = Squeeze(s) }")
    )
    first, second = (session.run(None, {"x": np.zeros((1, 3), np.float32)})[0] for _ in range(2))
    assert first.shape == (3,) and not np.array_equal(first, second)


def test_memory_may_be_misaligned_or_bound_twice(host):
    session = host(parsed("(float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }"))
    x = np.zeros(17, np.uint8)[1:].view(np.float32).reshape(2, 2)
    x[:] = [[1, 2], [3, 4]]
    assert session.run(None, {"x": x})[0].tolist() == [[7, 10], [15, 22]]
    both, binding = onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", both)
    binding.bind_ortvalue_output("y", both)
    session.run_with_iobinding(binding)
    assert both.numpy().tolist() == [[7, 10], [15, 22]]


def test_threads_share_a_session_that_has_failed(host):
    session = host(parsed("(float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"))
    x = np.arange(50, dtype=np.float32)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*Gather"):
        session.run(None, {"x": x, "i": np.int64([50])})
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: session.run(None, {"x": x, "i": np.int64([i])})[0][0], range(50))
    assert list(results) == list(x)


def test_the_branches_of_a_merged_decoder(host, tmp_path):
    model = speech.whisper_decoder()
    encoded = np.random.default_rng(0).standard_normal((1, 100, 384), np.float32)
    session = host(model, tmp_path)
    assert_agrees(session, model, speech.decoder_inputs(encoded, speech.WHISPER_PROMPT))
    steps = steps_of(session)
    assert steps["tilefuse"] > 0 and steps["If"] == 1


def arrays_in(folder, kind):
    files = sorted(folder.glob(f"{kind}_*.pb"), key=lambda file: int(file.stem.partition("_")[2]))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


def test_onnxs_node_tests_that_the_host_passes_still_pass(host):
    def passes(open_session, folder):
        try:
            session, data = open_session(folder / "model.onnx"), folder / "test_data_set_0"
            inputs = dict(zip((one.name for one in session.get_inputs()), arrays_in(data, "input")))
            for actual, expected in zip(session.run(None, inputs), arrays_in(data, "output"), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7)
        except Exception:
            return False
        return True

    onnxruntime.set_default_logger_severity(4)
    folders = sorted((onnx_suite.DATA / "node").glob("test_*"))
    usual = [folder for folder in folders if passes(open_peer, folder)]
    assert len(usual) > 1000
    assert [folder.name for folder in usual if not passes(host, folder)] == []
