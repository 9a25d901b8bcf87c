"""Sequences, optionals and ranks that depend on sizes, against ONNX Runtime."""

from tests.differential import dynamic


def test_generated_graphs_agree():
    assert sum(map(dynamic.compare, range(200))) > 700
