"""A plan of each format version still opens, and agrees with ONNX's reference evaluator on its model."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

ROOT = Path(__file__).parents[2]
FOLDERS = sorted((ROOT / "tests" / "runtime" / "plans").iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_it_runs(tilefuse, tmp_path, folder):
    inputs = {"x": np.random.default_rng(0).standard_normal((3, 4), np.float32), "ids": np.array([3, 0, -2])}
    np.savez(tmp_path / "inputs.npz", **inputs)
    tilefuse("inspect", folder / "model.plan", "--verify")
    tilefuse("run", folder / "model.plan", "-i", "inputs.npz", "-o", ".")
    evaluator = ReferenceEvaluator(onnx.parser.parse_model((folder / "model.onnxtxt").read_text()))
    for name, expected in zip(evaluator.output_names, evaluator.run(None, inputs)):
        np.testing.assert_allclose(
            np.load(tmp_path / f"{name}.npy"), expected, rtol=0, atol=1e-5, err_msg=name
        )


def test_together_they_hold_every_op():
    headers = "".join(path.read_text() for path in (ROOT / "ir" / "ops").glob("*.h"))
    plans = b"".join((folder / "model.plan").read_bytes() for folder in FOLDERS)
    names = re.findall(r'kName = "(\w+)"', headers)
    assert names
    assert [name for name in names if bytes([len(name)]) + name.encode() not in plans] == []
