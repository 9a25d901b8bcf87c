"""The verbs of `./dev`. Each first brings the environment, and what it needs of the build, up to date."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

from tools import environment, lint
from tools.environment import BUILD, PYTHON, ROOT, announce, run

TILEFUSE = BUILD / "release" / "bin" / "tilefuse"
# The example models, and the relative error that each may have. The MXFP4 one rounds to float16.
DEMOS = {
    "matmul_leaky_relu": "1e-5",
    "encoder_layer": "1e-5",
    "mxfp4_matmul": "5e-4",
    "hifloat8_matmul": "1e-5",
}


def build(*targets: str, preset: str = "release") -> None:
    if not (BUILD / preset / "build.ninja").exists():
        announce(f"Configuring the {preset} build")
        run("cmake", "--preset", preset, "--log-level=WARNING", progress=True)
    jobs = str(len(os.sched_getaffinity(0)))
    run("cmake", "--build", "--preset", preset, "--parallel", jobs, "--target", *targets, progress=True)


def demo() -> None:
    build("tilefuse")
    run(PYTHON, "-m", "models.example_inputs", BUILD / "demo")
    for name, tolerance in DEMOS.items():
        model, plan = f"models/{name}.onnxtxt", f"build/demo/{name}.plan"
        files = sorted((BUILD / "demo" / name).glob("*.pb"))
        inputs = [word for file in files for word in ("-i", f"{file.stem}={file.relative_to(ROOT)}")]
        for words in (
            ["compile", model, "-o", plan],
            ["inspect", plan],
            ["compare", model, plan, *inputs, "--tolerance", tolerance],
            ["bench", plan, *inputs],
        ):
            print(f"\n$ tilefuse {' '.join(words)}", flush=True)
            run(TILEFUSE, *words)


def test(suite: str | None) -> None:
    if suite is None:
        build("all")
        run(BUILD / "release" / "bin" / "tilefuse_tests", "--gtest_brief=1")
        run(PYTHON, "-m", "pytest", "tests/command")
    elif suite == "real":
        environment.ensure_peers()
        build("tilefuse")
        run(PYTHON, "-m", "pytest", "tests/real")
    else:
        build("tilefuse")
        build("all", preset="sanitize")
        # Protocol Buffers' headers mark spare capacity, which its uninstrumented library then rightly uses.
        os.environ["ASAN_OPTIONS"] = "detect_container_overflow=0"
        run(BUILD / "sanitize" / "bin" / "tilefuse_tests", "--gtest_brief=1")
        run(PYTHON, "-m", "pytest", "tests/command", f"--tilefuse={BUILD / 'sanitize' / 'bin' / 'tilefuse'}")
        run(PYTHON, "-m", "pytest", "tests/long")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="./dev", description="Builds, tests and benchmarks tilefuse.")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    verbs.add_parser("demo", help="compile, check and time the example models")
    verbs.add_parser("build", help="build build/release/bin/tilefuse")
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
    elif arguments.verb == "test":
        test(arguments.suite)
    elif arguments.verb == "lint":
        build("tilefuse_plan_schema")  # clang-tidy needs the generated header.
        lint.lint(fix=arguments.fix)
    elif arguments.verb == "bench":
        environment.ensure_peers()
        build("tilefuse")
        run(PYTHON, "-m", "bench", *rest)
    elif arguments.verb == "exec":
        build("tilefuse")
        os.execvpe(rest[0], rest, environment.variables())
    else:
        build("tilefuse")
        announce(f"Built {TILEFUSE.relative_to(ROOT)}")


def main() -> int:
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
