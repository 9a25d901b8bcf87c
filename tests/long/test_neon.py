"""The tests of the inner loops, built for Arm and run under QEMU."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tools.environment import PREFIX, ROOT, ensure_arm_compiler

EMULATOR, GOOGLETEST = "qemu-aarch64", Path("/usr/src/googletest/googletest")


@pytest.mark.skipif(
    not (shutil.which(EMULATOR) and GOOGLETEST.exists()), reason="needs Debian's qemu-user and googletest"
)
def test_the_inner_loops_hold_on_neon(tmp_path):
    # Only Highway is taken from the environment: its other headers are for this machine's libraries.
    (tmp_path / "hwy").symlink_to(PREFIX / "include" / "hwy")
    folders = [ROOT, ROOT / "include", tmp_path, GOOGLETEST, GOOGLETEST / "include"]
    build = [ensure_arm_compiler(), "-std=c++23", "-ffp-contract=off", *(f"-I{path}" for path in folders)]
    tests = [*ROOT.glob("tests/backend/*simd_test.cc")]
    tests += [GOOGLETEST / "src/gtest-all.cc", GOOGLETEST / "src/gtest_main.cc"]
    # Highway's library is not built for Arm. All that it would do is ask the CPU, and QEMU's has everything.
    tests.append(tmp_path / "targets.cc")
    tests[-1].write_text("#include <hwy/targets.h>\nint64_t hwy::SupportedTargets() { return HWY_ALL_NEON; }")
    jobs = [["-O3", source] for source in ROOT.glob("backend/cpu/simd/**/*.cc")] + [
        [source] for source in tests
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: subprocess.run([*build, "-c", *job], cwd=tmp_path, check=True), jobs))
    subprocess.run([*build, "-static", *tmp_path.glob("*.o"), "-o", tmp_path / "tests"], check=True)

    result = subprocess.run([EMULATOR, tmp_path / "tests"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    for name in ("neon", "neondot"):
        assert f"OK ] EachInstructionSet/Simd.MultipliesEveryPartialTile/{name} " in result.stdout
        assert (
            f"OK ] EachInstructionSet/PackedSimd.IntegerProductsAreExactInEveryPartialTile/{name} "
            in result.stdout
        )
