"""The tests of the inner loops, built for Arm and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tools.environment import PREFIX, ROOT

COMPILER, EMULATOR, GOOGLETEST = (
    "aarch64-linux-gnu-g++",
    "qemu-aarch64",
    Path("/usr/src/googletest/googletest"),
)


@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR) and GOOGLETEST.exists()),
    reason="needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest",
)
def test_the_primitives_hold_on_neon(tmp_path):
    # Only Highway is taken from the environment: its other headers are for this machine's libraries.
    (tmp_path / "hwy").symlink_to(PREFIX / "include" / "hwy")
    folders = [ROOT, ROOT / "include", tmp_path, GOOGLETEST, GOOGLETEST / "include"]
    build = [COMPILER, "-std=c++23", "-ffp-contract=off", *(f"-I{folder}" for folder in folders)]
    sources = [
        ROOT / "tests/backend/simd_test.cc",
        GOOGLETEST / "src/gtest-all.cc",
        GOOGLETEST / "src/gtest_main.cc",
    ]
    subprocess.run([*build, "-O3", "-c", ROOT / "backend/cpu/simd/primitives.cc"], cwd=tmp_path, check=True)
    subprocess.run([*build, "-static", *sources, "primitives.o", "-o", "tests"], cwd=tmp_path, check=True)

    result = subprocess.run([EMULATOR, tmp_path / "tests"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert "OK ] EachInstructionSet/Simd.MultipliesEveryPartialTile/neon" in result.stdout
