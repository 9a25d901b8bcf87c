"""`cmake --install`, and programs that find it."""

import os
import re
import subprocess

import pytest

from tests.embedding.examples import ROOT, Examples


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(
        ["cmake", "--install", ROOT / "build" / "release", "--prefix", folder / "first"], check=True
    )
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    environment = {name: value for name, value in os.environ.items() if name != "CMAKE_PREFIX_PATH"}
    return Examples(prefix, tmp_path_factory.mktemp("project"), environment | {"CMAKE_GENERATOR": "Ninja"})


def test_programs_in_cpp_and_c_and_a_plugin_build_and_run(examples, prefix):
    examples.check_with(prefix / "bin" / "tilefuse")


def test_the_runtime_needs_no_onnx(examples, prefix):
    libraries = examples.run("ldd", "out/run_plan")
    assert str(prefix / "lib" / "libtilefuse_runtime.so") in libraries
    assert "onnx" not in libraries
    assert "libonnx" in examples.run("ldd", "out/run_model")


def test_the_command_finds_its_module(examples, prefix):
    assert "modules: mpi" in examples.run(prefix / "bin" / "tilefuse", "--version")


def test_the_headers_include_only_each_other_and_the_standards(prefix):
    headers = list((prefix / "include" / "tilefuse").iterdir())
    assert {one.name for one in headers} == {one.name for one in (ROOT / "include" / "tilefuse").iterdir()}
    for header in headers:
        for name in re.findall(r"#include (\S+)", header.read_text()):
            assert re.fullmatch(r'<[a-z_]+>|<std\w+\.h>|"tilefuse/\w+\.h"', name), header.name


def test_the_libraries_cannot_print_or_exit(prefix):
    for name in ("runtime", "compiler"):
        library = prefix / "lib" / f"libtilefuse_{name}.so"
        imported = subprocess.check_output(["readelf", "--dyn-syms", "--wide", library], text=True)
        assert "malloc" in imported or "_Znwm" in imported
        assert (
            re.findall(r"UND (_?exit|abort|stdout|stderr|f?puts|printf|_ZSt4c(?:out|err|log))\b", imported)
            == []
        )
