"""The real module, with any GPU hidden from it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[2] / "models" / "matmul_leaky_relu.onnxtxt"


@pytest.fixture
def command(real_command, monkeypatch):
    if not (real_command.parents[1] / "lib" / "libtilefuse_cuda.so").exists():
        pytest.skip("the build has found no nvcc")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return real_command


def test_a_plan_is_compiled_and_inspected_but_never_run_on_the_cpu(tilefuse):
    assert "cuda" in tilefuse("--version").stdout
    tilefuse("compile", MODEL, "-o", "model.plan", "--target", "cuda")
    assert "MatMul (cuda)" in tilefuse("inspect", "model.plan", "--verify").stdout
    result = tilefuse("bench", "model.plan", status=1)
    assert "no NVIDIA driver is installed" in result.stderr or "cannot find a GPU" in result.stderr
    assert not result.stdout


def test_the_tests_for_a_gpu_are_skipped_or_fail_where_one_is_needed(command):
    words = [command.with_name("tilefuse_gpu_tests"), "--gtest_filter=Sessions.*"]
    report = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "PASSED  ] 0 tests" in report and "SKIPPED" in report
    needed = subprocess.run(
        words, capture_output=True, env=os.environ | {"TILEFUSE_NEEDS_GPU": "1"}, check=False
    )
    assert needed.returncode == 1


def test_a_missing_module_is_named(real_command, tmp_path):
    library = shutil.copy(real_command.parents[1] / "lib" / "libtilefuse_runtime.so", tmp_path)
    words = [real_command, "compile", MODEL, "-o", tmp_path / "model.plan", "--target", "cuda"]
    result = subprocess.run(
        words, env=os.environ | {"LD_PRELOAD": library}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "libtilefuse_cuda.so" in result.stderr
