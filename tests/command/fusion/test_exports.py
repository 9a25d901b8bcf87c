"""Real exporters' graphs, against PyTorch's outputs."""

import json
from pathlib import Path

import numpy as np
import pytest

EXPORTS = Path(__file__).parents[1] / "exports"


@pytest.mark.parametrize("name", ["bert", "bert_sdpa"])
@pytest.mark.parametrize("flags", [[], ["--no-fuse"], ["--reference"]])
def test_matches_pytorch(tilefuse, tmp_path, name, flags):
    saved = np.load(EXPORTS / f"{name}.npz")
    for run in {key.split("/")[0] for key in saved}:
        inputs = {key.split("/")[2]: saved[key] for key in saved if key.startswith(f"{run}/in/")}
        np.savez(tmp_path / "inputs.npz", **inputs)
        tilefuse("run", EXPORTS / f"{name}.onnx", "-i", "inputs.npz", "-o", "out", *flags)
        actual = np.load(tmp_path / "out" / "last_hidden_state.npy")
        np.testing.assert_allclose(actual, saved[f"{run}/out/last_hidden_state"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["bert", "bert_sdpa"])
def test_a_layer_is_seven_steps(tilefuse, name):
    steps = json.loads(tilefuse("inspect", EXPORTS / f"{name}.onnx", "--json").stdout)["steps"]
    layer = ["MatMul", "Attention", "MatMul", "Normalize", "MatMul", "MatMul", "Normalize"]
    assert [step["op"] for step in steps[-7:]] == layer
