"""The real module, with any GPU hidden from it."""

import os
import shutil
import subprocess
import sys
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


CHOOSING_A_PROVIDER = f"""
import numpy, tilefuse as ort
session = ort.InferenceSession({str(MODEL)!r}, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
feed = {{one.name: numpy.ones(one.shape, "f") for one in session.get_inputs()}}
print(ort.get_device(), ort.get_available_providers()[0], session.get_providers()[0])
print(session.run(None, feed)[0][0, 0])
session.set_providers(["CPUExecutionProvider"])
print(*session.get_providers(), session.run(None, feed)[0][0, 0])
"""


@pytest.mark.parametrize(
    ("device", "provider"), [("CPU", "CPUExecutionProvider"), ("GPU", "CUDAExecutionProvider")]
)
def test_the_provider_for_cuda_means_the_gpu_where_there_is_one(command, device, provider):
    emulator = {"LD_PRELOAD": str(command.parents[1] / "emulated" / "libtilefuse_runtime.so")}
    environment = os.environ | (emulator if device == "GPU" else {})
    printed = subprocess.check_output([sys.executable, "-c", CHOOSING_A_PROVIDER], env=environment, text=True)
    assert printed.split() == [device, provider, provider, "256.0", "CPUExecutionProvider", "256.0"]


def test_a_missing_module_is_named(real_command, tmp_path):
    library = shutil.copy(real_command.parents[1] / "lib" / "libtilefuse_runtime.so", tmp_path)
    words = [real_command, "compile", MODEL, "-o", tmp_path / "model.plan", "--target", "cuda"]
    result = subprocess.run(
        words, env=os.environ | {"LD_PRELOAD": library}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "libtilefuse_cuda.so" in result.stderr
