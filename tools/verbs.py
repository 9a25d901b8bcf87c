"""The verbs of `./dev`. Each first brings the environment, and what it needs of the build, up to date."""

from __future__ import annotations

import argparse
import fcntl
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools import environment, lint
from tools.environment import BUILD, CORES, PYTHON, ROOT, TEST_FILES, announce, run
from tools.wheels import make_wheel

TILEFUSE = BUILD / "release" / "bin" / "tilefuse"
PRODUCT = ("tilefuse", "tilefuse_devices", "tilefuse_ort", "tilefuse_python")


class Demo(NamedTuple):
    model: str
    tolerance: str = "1e-5"
    ranks: int = 1


DEMOS = [
    Demo("matmul_leaky_relu"),
    Demo("encoder_layer"),
    Demo("mxfp4_matmul", tolerance="5e-4"),  # It rounds to float16.
    Demo("hifloat8_matmul"),
    Demo("hifloat8_all_reduce", ranks=8),
]


def build(*targets: str, preset: str = "release") -> None:
    if not (BUILD / preset / "build.ninja").exists():
        announce(f"Configuring the {preset} build")
        run("cmake", "--preset", preset, "--log-level=WARNING", progress=True)
    with (BUILD / preset / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two verbs may run at once, but two builds may not.
        run(
            "cmake",
            "--build",
            "--preset",
            preset,
            "--parallel",
            str(CORES),
            "--target",
            *targets,
            progress=True,
        )


def demo_commands() -> Iterator[list[str]]:
    """To be run in the checkout. It first writes their inputs."""
    run(PYTHON, "-m", "models.example_inputs", BUILD / "demo")
    for name, tolerance, ranks in DEMOS:
        model, plan = f"models/{name}.onnxtxt", f"build/demo/{name}.plan"
        folder, flags = f"build/demo/{name}", []
        if ranks > 1:
            folder, flags = folder + "/{rank}", ["--ranks", str(ranks)]
        for file in sorted((ROOT / folder.format(rank=0)).glob("*.pb")):
            flags += ["-i", f"{file.stem}={folder}/{file.name}"]
        yield ["tilefuse", "compile", model, "-o", plan]
        yield ["tilefuse", "inspect", plan]
        yield ["tilefuse", "compare", model, plan, *flags, "--tolerance", tolerance]
        yield ["tilefuse", "bench", plan, *flags]
    yield ["captured_all_reduce"]


def demo() -> None:
    build("tilefuse", "captured_all_reduce")
    for words in demo_commands():
        print(f"\n$ {' '.join(words)}", flush=True)
        run(*words)


def package() -> None:
    """Writes the wheel and the archive to build/dist."""
    build("all")
    folder = BUILD / "dist"
    shutil.rmtree(folder, ignore_errors=True)
    wheel = make_wheel(folder)
    name = f"tilefuse-{wheel.name.split('-')[1]}-linux-{platform.machine()}"
    with tempfile.TemporaryDirectory() as staging:
        prefix = Path(staging, name)
        run("cmake", "--install", BUILD / "release", "--prefix", prefix, progress=True)
        run(PYTHON, ROOT / "tools" / "bundle.py", prefix)
        archive = shutil.make_archive(str(folder / name), "gztar", staging, name)
    print(wheel, archive, sep="\n")


def gpu_kit() -> None:
    if not shutil.which("nvcc"):
        raise OSError("the kit needs CUDA's nvcc on PATH")
    build("tilefuse", "tilefuse_cuda", "tilefuse_gpu_tests", "cublaslt_peer")
    run(PYTHON, "-m", "tools.gpu_kit", BUILD / "gpu-kit")


def pytest(*arguments: str) -> None:
    """On every core. A file's tests stay together, since they share fixtures that are slow to make."""
    run(PYTHON, "-m", "pytest", f"--numprocesses={CORES}", "--dist=loadfile", *arguments)


def test_build(preset: str) -> None:
    programs = BUILD / preset / "bin"
    build("all", preset=preset)
    run(programs / "tilefuse_tests", "--gtest_brief=1")
    run(programs / "tilefuse_rank_tests", "--gtest_brief=1")
    pytest("tests/command", f"--tilefuse={programs / 'tilefuse'}", f"--basetemp={TEST_FILES}")


def test_cuda() -> None:
    """The same tests run on the GPU, or are reported as skipped, and then on the emulator."""
    program = ("tilefuse_gpu_tests", "--gtest_brief=1")
    announce("The CUDA back end on a GPU")
    run(*program)
    announce("The CUDA back end on the emulator")
    library = BUILD / "release" / "emulated" / "libtilefuse_runtime.so"
    run("env", f"LD_PRELOAD={library}", "TILEFUSE_NEEDS_GPU=1", *program, "--gtest_filter=-Large.*")
    pytest("tests/cuda")


def test_for_races() -> None:
    """ThreadSanitizer cannot see into TBB, so ranks of several threads get a stress loop instead."""
    build("tilefuse_rank_tests", preset="threads")
    run(BUILD / "threads" / "bin" / "tilefuse_rank_tests", "--gtest_brief=1")
    run("env", "TILEFUSE_TEST_THREADS=2", "tilefuse_rank_tests", "--gtest_brief=1", "--gtest_repeat=20")


def test(suite: str | None) -> None:
    if suite is None:
        test_build("release")
        test_cuda()
        pytest("tests/python", "tests/embedding")
    elif suite == "real":
        environment.ensure_peers()
        environment.ensure_clients()
        build("all")
        pytest("tests/real")
    else:
        environment.ensure_peers()
        environment.ensure_clients()
        package()
        # Protocol Buffers' headers mark spare capacity, which its uninstrumented library then rightly uses.
        os.environ["ASAN_OPTIONS"] = "detect_container_overflow=0"
        test_build("sanitize")
        test_for_races()
        run(PYTHON, "-m", "pytest", "tests/long")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="./dev", description="Builds, tests and benchmarks tilefuse.")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    verbs.add_parser("demo", help="compile, check and time the example models")
    verbs.add_parser("build", help="build build/release/bin/tilefuse")
    verbs.add_parser("package", help="make a wheel and an archive in build/dist")
    verbs.add_parser("gpu-kit", help="make build/gpu-kit, which tests and measures tilefuse on a GPU")
    tests = verbs.add_parser("test", help="run the tests that need no download, or the `real` or `long` ones")
    tests.add_argument("suite", nargs="?", choices=["real", "long"])
    linter = verbs.add_parser("lint", help="run the formatters, the linters and the type checker")
    linter.add_argument("--fix", action="store_true", help="reformat the code first")
    verbs.add_parser("bench", help="measure tilefuse beside its peers", add_help=False)
    verbs.add_parser("exec", help="run a command in the environment, with tilefuse on PATH")

    # What follows these two verbs belongs to another program.
    words = sys.argv[1:]
    own = 1 if words[:1] in (["bench"], ["exec"]) else len(words)
    if words == ["exec"]:
        parser.error("exec needs a command")
    return parser.parse_args(words[:own]), words[own:]


def dispatch(arguments: argparse.Namespace, rest: list[str]) -> None:
    environment.ensure_tools()
    if arguments.verb == "demo":
        demo()
    elif arguments.verb == "package":
        package()
    elif arguments.verb == "gpu-kit":
        gpu_kit()
    elif arguments.verb == "test":
        test(arguments.suite)
    elif arguments.verb == "lint":
        build("tilefuse_plan_schema")  # clang-tidy needs the generated header.
        lint.lint(fix=arguments.fix)
    elif arguments.verb == "bench":
        environment.ensure_peers()
        build(*PRODUCT, "call_probe")
        has_own_module = rest[:1] in (["zoo"], ["accuracy"], ["serving"])
        run(PYTHON, "-m", *([f"bench.{rest[0]}", *rest[1:]] if has_own_module else ["bench", *rest]))
    elif arguments.verb == "exec":
        build(*PRODUCT)
        if {"serve", "tilefuse.serve"} & set(rest):
            environment.ensure_clients()
        os.execvpe(rest[0], rest, environment.variables())
    else:
        build("tilefuse", "tilefuse_devices")
        announce(f"Built {TILEFUSE.relative_to(ROOT)}")


def main() -> int:
    os.environ.update(environment.NO_TELEMETRY)  # For the installers too, which run outside the environment.
    try:
        dispatch(*parse_arguments())
    except subprocess.CalledProcessError as error:
        announce(f"Failed: {' '.join(map(str, error.cmd[:4]))}")
        return 1
    except (OSError, lint.LintError) as error:
        announce(f"Failed: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
