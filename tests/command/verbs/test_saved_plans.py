"""A plan of each format version still opens, and agrees with ONNX's reference evaluator on its model."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from ml_dtypes import float8_e8m0fnu
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_25

from tests.command.paging import Step, generate

ROOT = Path(__file__).parents[3]
INPUTS = ROOT / "tests" / "runtime" / "plans" / "inputs.npz"
FOLDERS = sorted(INPUTS.parent.glob("v*"))
PAGED = [folder for folder in FOLDERS if folder.name.endswith("_paged")]
STATEFUL = [folder for folder in FOLDERS if folder.name.endswith("_states")]
UNPAGED = [folder for folder in FOLDERS if folder not in PAGED + STATEFUL]


class DequantizeLinear(DequantizeLinear_25):
    op_domain = ""


class TRT_MXFP8DequantizeLinear(OpRun):
    op_domain = "trt"

    def _run(self, x, scale, axis, block_size):
        return (
            x.astype(np.float32) * np.repeat(scale.view(float8_e8m0fnu).astype(np.float32), block_size, axis),
        )


class AllReduce(OpRun):
    op_domain = "ai.tilefuse"

    def _run(self, x, op):
        return (x,)  # There is one rank.


class GroupQueryAttention(OpRun):
    op_domain = "com.microsoft"

    def _run(self, q, k, v, past, *_, **__):
        """Only the cache of keys, for one head whose past is full."""
        return q, np.concatenate([past, k[:, None]], 2), v


class AdvanceStep(OpRun):
    op_domain = "ai.tilefuse"

    def _run(self, tokens, sampled, positions, lengths, slots, tables, block_size):
        blocks = tables[np.arange(len(tables)), lengths // block_size]
        return sampled, lengths, lengths + 1, blocks * block_size + lengths % block_size


class MaxRoiPool(OpRun):
    op_domain = ""

    def _run(self, x, boxes, pooled_shape, spatial_scale):
        """For one box, whose bins are equal."""
        image, left, top, right, bottom = (boxes[0] * spatial_scale).astype(int)
        inside = x[image, :, top : bottom + 1, left : right + 1]
        rows, columns = pooled_shape
        return (inside.reshape(1, len(inside), rows, inside.shape[1] // rows, columns, -1).max((3, 5)),)


class Gate(OpRun):
    op_domain = "example"

    def _run(self, x, sharpness):
        a, b = np.split(x, 2, axis=-1)
        return (a / (1 + np.exp(-sharpness * b)),)


def evaluated(folder):
    """For a new plan, save this as its outputs.npz."""
    model = onnx.parser.parse_model((folder / "model.onnxtxt").read_text())
    own = [AdvanceStep, AllReduce, DequantizeLinear, Gate, GroupQueryAttention, MaxRoiPool]
    own += [TRT_MXFP8DequantizeLinear]
    evaluator = ReferenceEvaluator(model, new_ops=own)
    return dict(zip(evaluator.output_names, evaluator.run(None, dict(np.load(INPUTS)))))


@pytest.mark.parametrize("folder", UNPAGED, ids=lambda folder: folder.name)
def test_the_saved_outputs_are_the_models(folder):
    saved, expected = np.load(folder / "outputs.npz"), evaluated(folder)
    assert saved.keys() == expected.keys()
    for name in saved:
        np.testing.assert_allclose(saved[name], expected[name], rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("folder", UNPAGED, ids=lambda folder: folder.name)
def test_it_runs_under_each_instruction_set(
    tilefuse, instruction_sets, monkeypatch, tmp_path, gate_plugin, folder
):
    tilefuse("inspect", folder / "model.plan", "--verify", "--plugin", gate_plugin)
    for instruction_set in instruction_sets:
        monkeypatch.setenv("TILEFUSE_ISA", instruction_set)
        tilefuse("run", folder / "model.plan", "-i", INPUTS, "-o", instruction_set, "--plugin", gate_plugin)
        for name, expected in np.load(folder / "outputs.npz").items():
            tolerance = 0.02 * np.abs(expected).max() if name == "rounded" else 1e-5  # That one is quantized.
            actual = np.load(tmp_path / instruction_set / f"{name}.npy")
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("folder", PAGED, ids=lambda folder: folder.name)
def test_it_generates(tilefuse, tmp_path, folder):
    evaluator = ReferenceEvaluator(onnx.parser.parse_model((folder / "model.onnxtxt").read_text()))
    plan, tokens = folder / "model.plan", [3, 0, 5]
    pasts = dict.fromkeys(["past_key", "past_value"], np.zeros((1, 1, 0, 4), np.float32))
    while len(tokens) < 12:
        inputs = {"input_ids": np.int64([tokens]), "position_ids": np.int64([range(len(tokens))]), **pasts}
        logits = evaluator.run(["logits"], inputs)[0][0]
        tokens.append(int(logits[-1].argmax()))
    tilefuse("inspect", plan, "--verify")
    assert generate(tilefuse, [tokens[:3]], None, "--kv-block-size", 5, file=plan) == [tokens[3:]]
    np.testing.assert_allclose(
        Step(tilefuse, tmp_path, [tokens[:-1]], file=plan).run(), logits, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    "plan",
    [plan for folder in STATEFUL for plan in sorted(folder.glob("*.plan"))],
    ids=lambda plan: plan.stem,
)
def test_it_gives_the_tokens_of_transformers(tilefuse, tmp_path, plan):
    expected = json.loads((plan.parent / "expected.json").read_text())[plan.stem]
    flags = ["--kv-block-size", 4, "--prompt-chunk", 5, "--speculate", 2]
    if "source" in expected:
        np.savez(tmp_path / "source.npz", input_ids=expected["source"])
        flags += ["-i", "source.npz"]
    assert generate(tilefuse, [expected["prompt"]], len(expected["tokens"]), *flags, file=plan) == [
        expected["tokens"]
    ]


@pytest.mark.parametrize(
    ("headers", "pattern"),
    [("ir/ops/*.h", r'kName = "(\w+)"'), ("backend/**/*.h", r'Layout = "(\w+)"')],
    ids=["op", "layout"],
)
def test_together_they_hold_every(headers, pattern):
    names = re.findall(pattern, "".join(path.read_text() for path in ROOT.glob(headers)))
    plans = b"".join(plan.read_bytes() for folder in FOLDERS for plan in folder.glob("*.plan"))
    assert len(names) >= 2
    assert [name for name in names if bytes([len(name)]) + name.encode() not in plans] == []
