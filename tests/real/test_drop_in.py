"""The same calls on `onnxruntime` and on `tilefuse`, which must give the same results."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest
import tilefuse

TEXT = """<ir_version: 10, opset_import: ["" : 21], producer_name: "maker", domain: "example",
           model_version: 3, doc_string: "Scales.", metadata_props: ["stride": "32", "labels": "猫,dog"]>
scaler (float[batch, ?] x, float[1] w, seq(int64[2]) s) => (float[rows, columns] y, seq(int64[2]) t)
<float[1] w = {10}, float[1] b = {1}> { p = Mul(x, w)  y = Add(p, b)  t = Identity(s) }"""
MODEL = onnx.parser.parse_model(TEXT).SerializeToString()
X = np.float32([[1, 2], [3, 4]])
FEED = {"x": X, "s": [np.int64([5, 6])]}
TENSORS = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["" : 21]> m (float[n, 2] x) => (float[n, 2] y, float[2, n] z)'
    "{ y = Neg(x)  z = Transpose(x) }"
).SerializeToString()


def descriptions(ort):
    session = ort.InferenceSession(MODEL, providers=[("CPUExecutionProvider", {})])
    values = session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
    meta = session.get_modelmeta()
    names = [
        "producer_name",
        "graph_name",
        "domain",
        "description",
        "graph_description",
        "version",
        "custom_metadata_map",
    ]
    return (
        [(one.name, one.type, one.shape) for one in values],
        [getattr(meta, name) for name in names],
        ort.InferenceSession(TENSORS).get_modelmeta().version,
        session.get_providers(),
        session.get_provider_options(),
    )


def overriding(ort):
    session = ort.InferenceSession(MODEL)
    return [session.run(["y"], FEED | more)[0].tolist() for more in ({}, {"w": np.float32([-1])}, {})]


def options(ort):
    own = ort.SessionOptions()
    own.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    own.execution_mode, own.intra_op_num_threads = ort.ExecutionMode.ORT_PARALLEL, 1
    own.add_session_config_entry("session.intra_op.allow_spinning", "0")
    own.add_free_dimension_override_by_name("batch", 2)
    own.add_free_dimension_override_by_name("unheard_of", 2)
    bias = ort.OrtValue.ortvalue_from_numpy(np.float32([100]))
    for name in "b", "unheard_of":
        own.add_initializer(name, bias)
    session = ort.InferenceSession(MODEL, own)
    with pytest.raises(AttributeError):
        own.intra_op_threads = 1
    return session.get_inputs()[0].shape, session.run(["y"], FEED, ort.RunOptions())[0].tolist()


def terminating(ort):
    stop = ort.RunOptions()
    stop.terminate, stop.log_severity_level = True, 4
    with pytest.raises(Exception, match="terminate"):
        ort.InferenceSession(TENSORS).run(None, {"x": X}, stop)


def binding(ort):
    session = ort.InferenceSession(TENSORS)
    x, y = X.copy(), np.zeros_like(X)
    bound = session.io_binding()
    bound.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    bound.bind_output("z")
    bound.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    results = []
    for _ in range(2):
        session.run_with_iobinding(bound)
        results += [y.tolist(), [one.tolist() for one in bound.copy_outputs_to_cpu()]]
        x += 1
    bound.bind_output("y", "cpu", 0, np.float32, (1, 2), y.ctypes.data)
    with pytest.raises(Exception, match=r"(?i)shape|buffer"):
        session.run_with_iobinding(bound)
    return results


def values(ort):
    session = ort.InferenceSession(TENSORS)
    x, y = (
        ort.OrtValue.ortvalue_from_numpy(X.copy()),
        ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32),
    )
    bound = session.io_binding()
    bound.bind_ortvalue_input("x", x)
    bound.bind_ortvalue_output("y", y)
    x.update_inplace(X * 2)
    session.run_with_iobinding(bound)
    outputs = [y, *bound.get_outputs(), *session.run_with_ort_values(["z"], {"x": x})]
    return [
        (one.numpy().tolist(), one.shape(), one.data_type(), one.device_name(), one.is_tensor())
        for one in outputs
    ]


def pointers(ort):
    session, x = ort.InferenceSession(TENSORS), ort.OrtValue.ortvalue_from_numpy(X.T)
    bound = session.io_binding()
    bound.bind_input("x", "cpu", 0, x.element_type(), x.shape(), x.data_ptr())
    bound.bind_output("y")
    session.run_with_iobinding(bound)
    return bound.copy_outputs_to_cpu()[0].tolist()


def running_later(ort):
    own, results = ort.SessionOptions(), queue.Queue()
    own.intra_op_num_threads = 2
    session = ort.InferenceSession(TENSORS, own)
    session.run_async(
        ["y"], {"x": X}, lambda outputs, tag, error: results.put((outputs[0].tolist(), tag, error)), 7
    )
    return results.get(timeout=60)


@pytest.mark.parametrize(
    "program", [descriptions, overriding, options, terminating, binding, values, pointers, running_later]
)
def test_a_program_cannot_tell(program):
    assert program(tilefuse) == program(onnxruntime)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(tilefuse.Error, match="load_plugin"):
        tilefuse.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(tilefuse.Error, match="only the host's"):
        tilefuse.InferenceSession(TENSORS).io_binding().bind_input("x", "cuda", 0, np.float32, [1, 2], 64)
