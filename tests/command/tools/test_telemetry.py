"""Nothing that ./dev, the tests or the benchmarks start may report home."""

import os
import subprocess
import sys

import pytest

from tools.environment import ROOT

SWITCHES = ["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "NNCF_CI"]
SHOW = ["printenv", *SWITCHES]


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(f"from tools.environment import run; run(*{SHOW})", id="dev"),
        pytest.param(f"import subprocess, tests.conftest; subprocess.run({SHOW})", id="tests"),
        pytest.param(f"import subprocess, bench; subprocess.run({SHOW})", id="benchmarks"),
    ],
)
def test_what_they_start_has_telemetry_off(program):
    environment = os.environ | dict.fromkeys(SWITCHES, "0")
    words = [sys.executable, "-c", program]
    values = subprocess.check_output(words, cwd=ROOT, env=environment, text=True).split()
    assert values == ["1"] * len(SWITCHES)
