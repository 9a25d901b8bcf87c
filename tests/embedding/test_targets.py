"""The tests build everything, which would hide a module that a partial build leaves out."""

import subprocess

import pytest


@pytest.mark.parametrize("target", ["tilefuse", "tilefuse_python", "run_plan"])
def test_whatever_links_the_runtime_is_built_with_the_module_for_mpi(build_folder, target):
    words = ["ninja", "-C", build_folder, "-t", "inputs", target]
    inputs = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "lib/libtilefuse_mpi.so" in inputs
