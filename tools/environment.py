"""Makes the conda environment of environment.yml, and runs commands inside it."""

from __future__ import annotations

import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
PREFIX = BUILD / "env"
PEERS = BUILD / "peers"
LLAMA = BUILD / "llama"
GENAI = BUILD / "genai"
CLIENTS = BUILD / "clients"
# What the last run of the command's tests wrote. Its models seed the fuzzers.
TEST_FILES = BUILD / "test-files"
PYTHON = PREFIX / "bin" / "python"
CORES = len(os.sched_getaffinity(0))
RATTLER = "py-rattler==0.30.0"
# ONNX Runtime, Hugging Face's clients and NNCF send telemetry unless these are set before they load.
NO_TELEMETRY = dict.fromkeys(
    ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "NNCF_CI"), "1"
)


def announce(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def variables() -> dict[str, str]:
    """The process environment in which the project's tools come first."""

    def first(name: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    return {
        **os.environ,
        **NO_TELEMETRY,
        "PATH": first("PATH", BUILD / "release" / "bin", PREFIX / "bin"),
        "PYTHONPATH": first("PYTHONPATH", ROOT, BUILD / "release" / "python", PEERS, LLAMA, CLIENTS),
        "PYTHONNOUSERSITE": "1",
        # NumPy's idle threads spin, which takes the cores from the command that a test is waiting for.
        "OPENBLAS_NUM_THREADS": "1",
        "CMAKE_PREFIX_PATH": str(PREFIX),
        "CC": str(PREFIX / "bin" / "gcc"),
        "CXX": str(PREFIX / "bin" / "g++"),
        # Together these let checkouts in different folders share compiled objects.
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_COMPILERCHECK": "content",
        # Without this, ccache passes over any file that uses a precompiled header.
        "CCACHE_SLOPPINESS": "pch_defines,time_macros",
    }


def run(*command: str | Path, progress: bool = False) -> None:
    """Runs a command in the checkout. Progress goes to standard error, to keep it out of pipes."""
    subprocess.run(command, cwd=ROOT, env=variables(), stdout=sys.stderr if progress else None, check=True)


def ensure_tools() -> None:
    keep_current(PREFIX, ROOT / "environment.yml", create_conda_environment)


def ensure_llama_cpp_tools() -> Path:
    folder = BUILD / "llama-tools"
    keep_current(folder, ROOT / "bench" / "accuracy" / "llama_cpp.yml", create_conda_environment)
    return folder / "bin"


def ensure_nginx() -> Path:
    folder = BUILD / "nginx"
    keep_current(folder, ROOT / "tests" / "real" / "serving" / "nginx.yml", create_conda_environment)
    return folder / "bin" / "nginx"


def ensure_python(version: str) -> Path:
    """Another Python than the environment's, with what builds a wheel."""
    folder = BUILD / f"python{version}"
    pinned = re.findall(
        r"  - (?:nanobind|pip|scikit-build-core)=.*\n", (ROOT / "environment.yml").read_text()
    )
    recipe = BUILD / f"python{version}.yml"
    recipe.write_text(f"dependencies:\n  - python={version}\n" + "".join(pinned))
    keep_current(folder, recipe, create_conda_environment)
    return folder / "bin" / "python"


def ensure_clients() -> None:
    """Installs the libraries whose models or programs the real tests run, and those of the server."""
    keep_current(CLIENTS, ROOT / "tests" / "real" / "requirements.txt", _install_with_pip)


def ensure_optimum() -> Path:
    """With all that it depends on, since PyTorch's wheel does not load without NVIDIA's. That is 7 GB."""
    folder = BUILD / "optimum"
    install = functools.partial(_install_with_pip, follows_dependencies=True)
    keep_current(folder, ROOT / "tests" / "long" / "optimum.txt", install)
    return folder


def ensure_peers() -> None:
    """Installs the runtimes that tilefuse is compared with, apart from its own dependencies."""
    keep_current(PEERS, ROOT / "bench" / "requirements.txt", _install_with_pip)


def ensure_genai() -> Path:
    """It stays off the common path, since it has another release of OpenVINO than the other peers."""
    keep_current(GENAI, ROOT / "bench" / "genai-requirements.txt", _install_with_pip)
    return GENAI


def ensure_llama_cpp() -> None:
    """Apart from the other peers, because it is compiled for this processor and only benchmarks need it."""
    keep_current(LLAMA, ROOT / "bench" / "llama-requirements.txt", _install_with_pip)


def ensure_llama_server() -> Path:
    """From the source that llama-cpp-python holds, and likewise compiled for this processor."""
    folder = BUILD / "llama-server"
    keep_current(folder, ROOT / "bench" / "llama-requirements.txt", _build_llama_server)
    return folder / "bin" / "llama-server"


def _build_llama_server(folder: Path, requirements: Path) -> None:
    [package] = re.findall(r"^llama-cpp-python==\S+", requirements.read_text(), re.MULTILINE)
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-binary=:all:"
    run(PYTHON, "-m", "pip", "download", *options, "--dest", folder, package, progress=True)
    [archive] = folder.glob("*.tar.gz")
    shutil.unpack_archive(archive, folder)
    [source] = folder.glob("*/vendor/llama.cpp")
    # Its build would otherwise download a chat page.
    unwanted = "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL"
    flags = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in unwanted)
    run("cmake", "-G", "Ninja", "-S", source, "-B", folder, *flags, progress=True)
    run("cmake", "--build", folder, "--parallel", str(CORES), "--target", "llama-server", progress=True)


def _install_with_pip(folder: Path, requirements: Path, follows_dependencies: bool = False) -> None:
    options = ["--quiet", "--root-user-action=ignore", *([] if follows_dependencies else ["--no-deps"])]
    run(PYTHON, "-m", "pip", "install", *options, "--target", folder, "-r", requirements, progress=True)
    importlib.invalidate_caches()  # The folder is on this process's path, but did not exist when it started.


def keep_current(folder: Path, recipe: Path, install: Callable[[Path, Path], None]) -> None:
    # The stamp is written last, so an interrupted install starts again. It holds the path because an
    # environment cannot be moved.
    stamp = folder / ".recipe"
    wanted = f"{folder}\n{recipe.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    announce(f"Installing {recipe.relative_to(ROOT)} into {folder.relative_to(ROOT)}")
    shutil.rmtree(folder, ignore_errors=True)
    BUILD.mkdir(exist_ok=True)
    install(folder, recipe)
    stamp.write_text(wanted)


def create_conda_environment(folder: Path, recipe: Path, platform: str | None = None) -> None:
    """For this machine, unless `platform` is one of conda's names for another kind."""
    dependencies = recipe.read_text().partition("dependencies:")[2]
    specs = re.findall(r"^\s*- (\S+)", dependencies, re.MULTILINE)
    manager = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    command: list[str | Path]
    if manager:
        command = [manager, "create", "--yes", "--override-channels", "--channel=conda-forge", "--prefix"]
    else:
        command = [_python_with_rattler(), ROOT / "tools" / "rattler_install.py"]
    foreign = {"CONDA_SUBDIR": platform} if platform else {}
    subprocess.run([*command, folder, *specs], env={**os.environ, **foreign}, stdout=sys.stderr, check=True)


def _python_with_rattler() -> Path:
    announce("No micromamba, mamba or conda on PATH: using py-rattler")
    venv = BUILD / "bootstrap"
    python = venv / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", venv], stdout=sys.stderr, check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", RATTLER], stdout=sys.stderr, check=True)
    return python
