"""Fixtures for the tests that drive the built command from outside."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.command.launchers import Mpirun, Threads
from tests.command.model import Model
from tools.environment import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)


def pytest_addoption(parser):
    parser.addoption("--tilefuse", default="tilefuse", help="the command to test")


@pytest.fixture(scope="session")
def command(request):
    return request.config.getoption("--tilefuse")


@pytest.fixture(scope="session")
def instruction_sets(command):
    """Those that this processor has, as the command lists them."""
    environment = os.environ | {"TILEFUSE_ISA": "none"}
    result = subprocess.run(
        [command, "--version"], env=environment, capture_output=True, text=True, check=False
    )
    names = re.findall(r"'(\w+)'", result.stderr.partition("this CPU has")[2])
    assert names, result.stderr
    return names


@pytest.fixture(scope="session")
def build_folder(command):
    return Path(shutil.which(command)).resolve().parents[1]


@pytest.fixture(scope="session")
def gate_plugin(build_folder):
    return build_folder / "lib" / "libgate_plugin.so"


@pytest.fixture
def tilefuse(command, tmp_path):
    """Runs the command in the test's folder, and checks its exit status."""

    def run(*words, status=0, **options):
        words = [command, *map(str, words)]
        result = subprocess.run(
            words, cwd=tmp_path, capture_output=True, errors="replace", check=False, **options
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def threads(tilefuse):
    return Threads(tilefuse)


@pytest.fixture
def mpirun(command, tmp_path):
    return Mpirun(command, tmp_path)


@pytest.fixture(params=["threads", "mpirun"])
def launcher(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def save_model(tmp_path):
    """Saves a graph, given in ONNX's text syntax from its inputs on, as model.onnx."""

    def save(graph, edit=None):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> model {graph}')
        if edit:
            edit(model)
        onnx.save(model, tmp_path / "model.onnx")
        return "model.onnx"

    return save


@pytest.fixture
def build(tilefuse, tmp_path):
    """Makes a Model in the test's folder, in place of any earlier one."""
    return functools.partial(Model, tilefuse, tmp_path)


@pytest.fixture
def random():
    return np.random.default_rng(0)
