"""tilefuse, built for 64-bit Arm and run under QEMU, on processors that lack the better instruction sets."""

import functools
import os
import platform
import re
import shutil
import subprocess

import pytest

from models.smollm import QUESTIONS, SMOLLM, chat_prompt
from tests.command.paging import logprobs_in, scored, tokens_in
from tools import arm, verbs
from tools.environment import BUILD, ROOT

EMULATOR = "qemu-aarch64"
# For each instruction set, a processor that has no better one. What is switched off would only slow QEMU.
PROCESSORS = {"neoni8mm": "max,sve=off,pauth=off", "neondot": "neoverse-n1", "neon": "cortex-a53"}

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which(EMULATOR) or not shutil.which("apt-get"),
    reason="needs Debian on x86, and its qemu-user",
)


@pytest.fixture(scope="module")
def emulate():
    """Runs one of the programs, and checks its exit status."""
    arm.ensure_toolchain()
    verbs.build("tilefuse", "tilefuse_tests", "tilefuse_rank_tests", "captured_all_reduce", preset="arm")

    def run(instruction_set, program, *words, status=0, **variables):
        emulator = [EMULATOR, "-L", arm.SYSROOT, "-cpu", PROCESSORS[instruction_set]]
        command = [*emulator, BUILD / "arm" / "bin" / program, *map(str, words)]
        result = subprocess.run(
            command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


def passed_in(result):
    return re.findall(r"OK \] (\S+)", result.stdout)


@pytest.mark.parametrize("best", PROCESSORS)
def test_a_processor_is_offered_what_it_has(emulate, best):
    refusal = emulate(best, "tilefuse", "--version", status=1, TILEFUSE_ISA="none").stderr
    names = list(PROCESSORS)
    assert re.findall(r"'(\w+)'", refusal.partition("this CPU has")[2]) == names[names.index(best) :]


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_kernel_tests_pass(emulate, name):
    passed = passed_in(emulate(name, "tilefuse_tests", f"--gtest_filter=EachInstructionSet/*/{name}"))
    assert f"EachInstructionSet/PackedSimd.IntegerProductsAreExactInEveryPartialTile/{name}" in passed


def test_the_other_unit_tests_pass(emulate):
    """QEMU itself aborts when a forked child starts a thread."""
    assert passed_in(emulate("neondot", "tilefuse_tests", "--gtest_filter=-EachInstructionSet/*:Fork.*"))


def test_the_tests_of_ranks_pass(emulate):
    assert passed_in(emulate("neondot", "tilefuse_rank_tests"))


def test_the_demo_runs(emulate):
    for words in verbs.demo_commands():
        emulate("neoni8mm", *words)


def test_a_plan_from_x86_generates_the_same_tokens(emulate, tilefuse, tmp_path, monkeypatch):
    plan = tmp_path / "model.plan"
    flags = "--paged-kv", "--quantize=int4", "--rounding=nearest", "--activations=int8"
    tilefuse("compile", SMOLLM, "-o", plan, *flags)
    # Chunks of the prompts make products of many rows. Then two sequences decode, and last one alone.
    prompts = [chat_prompt(QUESTIONS[0]), chat_prompt(QUESTIONS[3])[-9:]]
    with monkeypatch.context() as x86:
        x86.setenv("TILEFUSE_ISA", "avx2")
        expected = scored(tilefuse, prompts, 12, "--prompt-chunk=16", file=plan)
    assert all(len(set(tokens)) > 6 for tokens in tokens_in(expected))
    for name in PROCESSORS:
        on_arm = functools.partial(emulate, name, "tilefuse")
        report = scored(on_arm, prompts, 12, "--prompt-chunk=16", file=plan)
        assert tokens_in(report) == tokens_in(expected), name
        assert logprobs_in(report) == logprobs_in(expected), name
