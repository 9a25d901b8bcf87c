"""`models.fetch` brings all of a model's external data."""

import onnx
import pytest
from onnx import TensorProto, helper

from models import fetch


def external(location):
    tensor = TensorProto(data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    return tensor


def node(**attributes):
    return helper.make_node("Any", [], [], **attributes)


def graph(*nodes, **tensors):
    return helper.make_graph(nodes, "graph", [], [], **tensors)


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """The names that the hub is asked for. It answers each with the test's model."""
    names = []
    monkeypatch.setattr(fetch, "fetch_file", lambda _, name: names.append(name) or tmp_path / "model.onnx")
    return names


def test_tensors_are_found_wherever_they_are(fetched, tmp_path):
    sparse = helper.make_sparse_tensor(external("d"), external("e"), [4])
    inner = graph(node(value=external("f")), initializer=[external("g")])
    nodes = node(value=external("b"), more=[external("c")]), node(body=graph(node(branches=[inner])))
    weights = [external("./a"), external("a"), external("sub/j")]
    model = helper.make_model(graph(*nodes, initializer=weights, sparse_initializer=[sparse]))
    function = model.functions.add(node=[node(value=external("h"))])
    function.attribute_proto.append(helper.make_attribute("default", external("i")))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    fetch.fetch_model("owner/name")
    assert fetched == [f"onnx/{name}" for name in ["model.onnx", *"abcdefghi", "sub/j"]]


@pytest.mark.parametrize("location", ["../w", "sub/../../w", "/w", ""])
def test_nothing_is_fetched_for_a_model_whose_data_escapes(fetched, tmp_path, location):
    model = onnx.ModelProto(graph=graph(initializer=[external("a"), external(location)]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside"):
        fetch.fetch_model("owner/name")
    assert fetched == ["onnx/model.onnx"]
