"""The kernels on the emulator, against ONNX's own tests and its evaluator."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.command.launchers import HANG_SECONDS
from tests.differential.trial import verdicts_on
from tools import onnx_suite

SAVED = Path(__file__).parents[1] / "runtime" / "plans"


def test_onnx_tests_end_as_on_the_cpu(command):
    """The command's tests hold the CPU to the same list."""
    verdicts = onnx_suite.check(command, "--target=cuda")
    assert list(verdicts) == onnx_suite.all_tests()
    assert onnx_suite.list_of_refused(verdicts) == onnx_suite.REFUSED.read_text()


@pytest.mark.parametrize("first", range(0, 100, 10))
def test_generated_graphs(command, tmp_path, first):
    assert verdicts_on(range(first, first + 10), command, tmp_path, ["--target=cuda"]) == []


def test_ranks_as_processes(build, mpirun, random):
    x, w = random.standard_normal((2, 2, 6, 6), np.float32)
    model = build("p = MatMul(x, w) y = ai.tilefuse.AllReduce(p)", {"x": x[0], "w": w[0]}, inputs="x w")
    y = model.run_together(mpirun, [{}, {"x": x[1], "w": w[1]}], "--target=cuda", "--comm-turns=2")
    np.testing.assert_allclose(y, (x @ w).sum(0), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("plan", sorted(SAVED.glob("v*/cuda.plan")), ids=lambda plan: plan.parent.name)
def test_a_saved_plan_still_opens(tilefuse, tmp_path, plan):
    tilefuse("run", plan, "-i", SAVED / "inputs.npz", "-o", ".")
    for name, expected in np.load(plan.with_name("outputs.npz")).items():
        tolerance = 0.02 * np.abs(expected).max() if name == "rounded" else 1e-5  # That one is quantized.
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, rtol=1e-4, atol=tolerance)


@pytest.mark.parametrize(("call", "status"), [("connect", 1), ("exchange", 1), ("close", 0)])
def test_a_call_of_nccl_that_never_returns_has_the_timeout(build, tilefuse, call, status):
    inputs = build("y = ai.tilefuse.AllReduce(x)", {"x": np.ones(4, np.float32)}).rank_flags([{}] * 2)
    words = ["run", "model.onnx", *inputs, "--target=cuda", "--ranks=2", "--timeout=2"]
    environment = os.environ | {"TILEFUSE_EMULATED_STALL": call}
    result = tilefuse(*words, env=environment, status=status, timeout=HANG_SECONDS)
    assert ("connecting the GPUs" in result.stderr) == (status == 1)


def test_stopping_nccl_after_a_failure_has_the_timeout(build, tilefuse):
    tensors = {"x": np.ones(4, np.float32), "i": np.int64([9])}
    model = build("s = ai.tilefuse.AllReduce(x) y = Gather(s, i)", tensors, "x i")
    words = ["run", "model.onnx", *model.rank_flags([{}] * 2), "--target=cuda", "--ranks=2", "--timeout=2"]
    environment = os.environ | {"TILEFUSE_EMULATED_STALL": "abort"}
    assert "index 9" in tilefuse(*words, env=environment, status=1, timeout=HANG_SECONDS).stderr
