"""The tests build everything, which would hide a module that a partial build leaves out."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", ["tilefuse", "tilefuse_python", "run_plan"])
def test_whatever_links_the_runtime_is_built_with_the_module_for_mpi(command, target):
    build = Path(shutil.which(command)).resolve().parents[1]
    words = ["ninja", "-C", build, "-t", "inputs", target]
    inputs = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "lib/libtilefuse_mpi.so" in inputs
