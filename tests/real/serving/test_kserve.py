"""Triton's HTTP client against a server."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.python.common import parsed
from tests.real.serving.server import refusal, serving

NAME = "team/model"
GRAPH = """(float[n, 2] x, int64[k] rows, bool[n] flags, string[m] words, bfloat16[2] small, uint8[1] byte)
    => (float[k, 2] picked, bool[n] others, string[m] same, bfloat16[2] twice, uint8[1] copy) {
    picked = Gather(x, rows)
    others = Not(flags)
    same = Identity(words)
    twice = Add(small, small)
    copy = Identity(byte)
}"""
INPUTS = {
    "x": np.array([[0.1, 2], [3, -4], [5, 6]], np.float32),
    "rows": np.array([2, 0]),
    "flags": np.array([True, False, True]),
    "words": np.array(["é".encode(), b"", b"two words"], object),
    "small": np.array([1.5, -3], ml_dtypes.bfloat16),
    "byte": np.array([255], np.uint8),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("kserve") / "model.onnx"
    onnx.save(parsed(GRAPH), path)
    with serving(path, "--name", NAME) as started:
        yield started


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as opened:
        yield opened


def tensors(is_binary=True, **changes):
    def tensor(name, array):
        one = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        return one.set_data_from_numpy(array, binary_data=is_binary or one.datatype() == "BF16")

    return [tensor(name, array) for name, array in (INPUTS | changes).items() if array is not None]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(NAME)
    assert not client.is_model_ready("other") and not client.is_model_ready(NAME, "2")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata(NAME)
    assert metadata["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": [-1, 2]}
    assert [one["datatype"] for one in metadata["outputs"]] == ["FP32", "BOOL", "BYTES", "BF16", "UINT8"]


@pytest.mark.parametrize("is_binary", [True, False])
def test_inference(client, is_binary):
    result = client.infer(NAME, tensors(is_binary), request_id="seven")
    np.testing.assert_array_equal(result.as_numpy("picked"), INPUTS["x"][[2, 0]], strict=True)
    np.testing.assert_array_equal(result.as_numpy("others"), ~INPUTS["flags"], strict=True)
    assert result.as_numpy("same").tolist() == INPUTS["words"].tolist()
    assert (result.as_numpy("twice").tolist(), result.as_numpy("copy").tolist()) == ([3, -6], [255])
    assert (result.get_response()["id"], result.get_response()["model_name"]) == ("seven", NAME)


def test_chosen_outputs_in_either_form(client):
    outputs = [triton.InferRequestedOutput(name, name == "others") for name in ("same", "others", "picked")]
    result = client.infer(NAME, tensors(rows=np.array([], np.int64)), outputs=outputs)
    assert [one["name"] for one in result.get_response()["outputs"]] == ["same", "others", "picked"]
    assert result.get_output("same")["data"] == ["é", "", "two words"]
    assert result.as_numpy("others").tolist() == [False, True, False]
    assert result.as_numpy("picked").shape == (0, 2)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"x": None}, {}, "missing inputs: 'x'"),
        ({"y": INPUTS["x"]}, {}, "the model's inputs are"),
        ({"x": np.ones((3, 2))}, {}, "it is FP64, but the model takes FP32"),
        ({"x": np.ones((3, 3), np.float32)}, {}, "'x'"),
        ({"rows": np.array([9])}, {}, "out of range"),
        ({"words": np.array([b"\xff"], object)}, {}, "utf-8"),
        ({}, {"sequence_id": 3}, "not supported"),
        ({}, {"outputs": [triton.InferRequestedOutput("picked", class_count=1)]}, "classification"),
        ({}, {"outputs": [triton.InferRequestedOutput("absent")]}, "the model's outputs are"),
        ({}, {"request_compression_algorithm": "gzip"}, "compressed"),
        ({"x": INPUTS["x"] * np.nan}, {"outputs": [triton.InferRequestedOutput("picked", False)]}, "NaN"),
    ],
)
def test_a_refusal(client, changes, options, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        client.infer(NAME, tensors(**changes), **options)
    assert caught.value.status().startswith("4")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", {"data": [[1, 2], [3, 4], [5, 6]]}, None),
        ("x", {"data": [[1, 2, 3], [4, 5, 6]]}, "have the shape"),
        ("x", {"data": [[1, 2], [3]]}, "not all of the type"),
        ("x", {"shape": [2**62, 2]}, "have the shape"),
        ("x", {"data": None, "parameters": {"binary_data_size": 24}}, "within the body"),
        ("rows", {"data": [0.5, 1]}, "not all of the type"),
        ("byte", {"data": [256]}, "out of the range"),
    ],
)
def test_tensors_in_json(server, name, change, message):
    def tensor(key, array):
        data = [one.decode() if isinstance(one, bytes) else one for one in array.ravel().tolist()]
        fields = {
            "name": key,
            "shape": array.shape,
            "datatype": np_to_triton_dtype(array.dtype),
            "data": data,
        }
        return fields | (change if key == name else {})

    body = json.dumps({"inputs": [tensor(*item) for item in INPUTS.items()]})
    answer = server.http.post(f"/v2/models/{NAME}/infer", content=body).json()
    assert message in answer["error"] if message else answer["outputs"][0]["data"] == [5, 6, 1, 2]


def test_what_the_protocol_cannot_carry_is_refused_at_the_start(tmp_path):
    onnx.save(
        parsed("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }"), tmp_path / "model.onnx"
    )
    assert "'y' is a sequence" in refusal(tmp_path / "model.onnx")
