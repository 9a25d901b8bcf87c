"""The plugin inside ONNX Runtime, against ONNX Runtime alone."""

import json
import re
import subprocess
import sys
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
from tools.environment import ROOT

NAME = "TilefuseExecutionProvider"


@pytest.fixture(scope="module")
def host():
    """Makes a session with the plugin. Its options are the provider's."""
    onnxruntime.register_execution_provider_library("tilefuse", tilefuse.ort_plugin_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]

    def make(model, profile=None, log_level=4, **provider_options):
        options = onnxruntime.SessionOptions()
        options.add_provider_for_devices(devices, provider_options)
        options.log_severity_level = log_level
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
    assert steps_of(session) == {"tilefuse": 1, "Det": 1, "Mul": 1}
    session = host(model, tmp_path, take_all="1")
    assert_agrees(session, model, {"x": np.ones((1, 2, 2), np.float32)})
    assert steps_of(session) == {"tilefuse": 2, "Det": 1}


def test_a_quantized_convolution_stays_with_the_host_which_can_still_fuse_it(host, tmp_path):
    model = parsed("""(float[1, 1, 4, 4] x) => (y)
        <float s = {0.25}, uint8 z = {128}, int8[1, 1, 1, 1] codes = {3}, int8 zero = {0},
         float[4, 1] w = {1, 2, 3, 4}> {
        first = MatMul(x, x)  q = QuantizeLinear(first, s, z)  d = DequantizeLinear(q, s, z)
        k = DequantizeLinear(codes, s, zero)  c = Conv(d, k)
        r = QuantizeLinear(c, s, z)  e = DequantizeLinear(r, s, z)  y = MatMul(e, w) }""")
    session = host(model, tmp_path)
    assert_agrees(session, model, {"x": np.eye(4, dtype=np.float32)[None, None] * 2})
    steps = steps_of(session)
    assert (steps["tilefuse"], steps["QLinearConv"], steps["Conv"]) == (2, 1, 0)


def test_a_partition_is_compiled_once_and_then_cached(host, tmp_path, capfd):
    def source_of_plan(weight=2, **options):
        model = parsed(f"(float[n, 1] x) => (y) <float[1, 1] w = {{{weight}}}> {{ y = MatMul(x, w) }}")
        session = host(model, log_level=1, **options)
        assert session.run(None, {"x": np.float32([[3]])})[0].tolist() == [[3 * weight]]
        return session, re.findall(r"tilefuse (compiles|shares|loads)", capfd.readouterr().err)

    cached = {"cache_dir": str(tmp_path / "plans")}
    first, source = source_of_plan()
    assert source == ["compiles"]
    assert source_of_plan(**cached)[1] == ["shares"]
    del first
    assert source_of_plan(**cached)[1] == ["loads"]
    [file] = (tmp_path / "plans").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert [source_of_plan(**cached)[1] for _ in range(2)] == [["compiles"], ["loads"]]
    assert source_of_plan(5, **cached)[1] == source_of_plan(fuse="0", **cached)[1] == ["compiles"]
    assert source_of_plan(cache_dir=str(file / "not a folder"))[1] == ["compiles"]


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


FLOATS = np.arange(1, 7, dtype=np.float32)
# A graph, inputs that tilefuse handles, and inputs that only the host does.
HANDED_BACK = {
    "a size of 0 that copies an axis": (
        "(float[n, 3] x, float[m] like) => (float[?, ?] y) <int64[1] rest = {-1}, float[3] w = {1, 2, 3}> {"
        "size = Shape(like)  shape = Concat<axis = 0>(size, rest)  p = Mul(x, w)  y = Reshape(p, shape) }",
        {"x": FLOATS.reshape(2, 3), "like": FLOATS},
        {"x": FLOATS.reshape(2, 3), "like": FLOATS[:0]},
    ),
    "a window larger than the input": (
        "(float[1, 1, n] x) => (float[1, 1, 1] y) {"
        "p = MaxPool<kernel_shape = [4], strides = [3]>(x)  y = GlobalAveragePool(p) }",
        {"x": FLOATS[None, None]},
        {"x": FLOATS[None, None, :3]},
    ),
    "an empty part of another shape": (
        "(float[n, 3] x, float[p, q] more) => (float[?, ?] y) { y = Concat<axis = 0>(x, more) }",
        {"x": FLOATS.reshape(2, 3), "more": FLOATS.reshape(2, 3)},
        {"x": FLOATS.reshape(2, 3), "more": FLOATS[:0].reshape(0, 1)},
    ),
    "NaN in a maximum": (
        "(float[1, 1, n] x) => (float[1, 1, ?] y) { y = MaxPool<kernel_shape = [2]>(x) }",
        {"x": FLOATS[None, None]},
        {"x": np.float32([[[1, np.nan, 3, 4]]])},
    ),
}


@pytest.mark.parametrize("name", HANDED_BACK)
def test_the_host_repeats_only_the_runs_that_tilefuse_cannot_match(host, capfd, name):
    graph, usual, unusual = HANDED_BACK[name]
    session, peer = host(parsed(graph)), open_peer(parsed(graph))
    verbose = onnxruntime.RunOptions()
    verbose.log_severity_level = 1
    for inputs in usual, unusual, usual:
        np.testing.assert_array_equal(
            session.run(None, inputs, verbose)[0], peer.run(None, inputs)[0], strict=True
        )
        assert ("tilefuse hands a run back" in capfd.readouterr().err) == (inputs is unusual)


@pytest.mark.parametrize(
    "node", ["ReduceMax(x)", "ReduceMin(x)", "GlobalMaxPool(x)", "MaxPool<kernel_shape = [2]>(x)"]
)
def test_a_nan_in_a_maximum_that_a_later_node_hides(host, node):
    model = parsed(f"""(float[1, 1, n] x) => (float[1, 1, ?] y) <float other = {{-7}}>
        {{ m = {node}  is_nan = IsNaN(m)  y = Where(is_nan, other, m) }}""")
    assert_agrees(host(model), model, {"x": np.float32([[[1, np.nan, 2, 0]]])}, tolerance=0)


def test_a_node_that_tilefuse_refuses_for_its_fixed_sizes_stays_with_the_host(host):
    model = parsed("(float[1, 1, 3] x) => (y) { y = MaxPool<kernel_shape = [4], strides = [3]>(x) }")
    assert_agrees(host(model), model, {"x": FLOATS[None, None, :3]})


@pytest.mark.parametrize(
    ("node", "x"),
    [
        ("DFT(x)", np.ones((1, 8192, 1), np.float32)),
        ("Slice(x, back, end, first, back)", FLOATS.reshape(6, 1, 1)),
        ('Resize(x, "", scales)', FLOATS.reshape(6, 1, 1)),
        ("ArgMax(x)", np.float32([1, np.nan, 3]).reshape(3, 1, 1)),
    ],
)
def test_a_node_that_the_host_reads_otherwise_stays_with_it(host, tmp_path, node, x):
    model = parsed(f"""(float[a, b, 1] x) => (y)
        <int64[1] back = {{-1}}, int64[1] end = {{{2**63 - 1}}}, int64[1] first = {{0}},
         float[3] scales = {{1.1, 1, 1}}>
        {{ y = {node} }}""")
    session = host(model, tmp_path)
    assert_agrees(session, model, {"x": x}, tolerance=0)
    assert steps_of(session) == {node.partition("(")[0]: 1}


@pytest.mark.parametrize(
    ("trials", "least_taken"), [("nodes 0 2", 1500), ("variants 0 20", 1000), ("graphs 0 200", 150)]
)
def test_the_plugin_keeps_the_hosts_answers(trials, least_taken):
    words = [sys.executable, "-m", "tests.differential.hosted", *trials.split()]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["taken"] >= least_taken
