"""Many runs from many threads, many graphs, and the fuzzers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tilefuse

from bench.workers.timing import memory_bytes
from tests.evaluator import evaluator_of
from tests.fuzz.__main__ import FUZZERS
from tools.environment import ROOT

THREADS, RUNS = 8, 100_000


def test_threads_share_a_plan_with_changing_shapes_in_flat_memory():
    model = onnx.load(ROOT / "tests" / "command" / "exports" / "bert.onnx")
    plan, evaluator, random = tilefuse.compile(model), evaluator_of(model), np.random.default_rng(0)
    cases = []
    for shape in [(batch, length) for batch in (1, 2, 3) for length in (1, 2, 5, 11, 16)]:
        inputs = {one.name: random.integers(0, 2, shape) for one in plan.inputs}
        inputs["attention_mask"][:, 0] = 1
        outputs = tilefuse.Session(plan).run(inputs)
        for actual, expected in zip(outputs.values(), evaluator.run(None, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
        cases.append((inputs, [output.tobytes() for output in outputs.values()]))
    sessions = [tilefuse.Session(plan, threads=1 + thread % 2) for thread in range(THREADS)]

    def count_wrong(thread, runs):
        picked = (cases[index] for index in np.random.default_rng(thread).integers(len(cases), size=runs))
        return sum(
            [one.tobytes() for one in sessions[thread].run(inputs).values()] != right
            for inputs, right in picked
        )

    with ThreadPoolExecutor(THREADS) as pool:
        assert sum(pool.map(count_wrong, range(THREADS), [500] * THREADS)) == 0
        warm = memory_bytes("VmRSS")
        assert sum(pool.map(count_wrong, range(THREADS), [RUNS // THREADS] * THREADS)) == 0
    assert memory_bytes("VmRSS") - warm < 2_000_000  # 20 bytes a run.


def test_more_generated_graphs():
    subprocess.run([sys.executable, "-m", "tests.differential", "300", "2000"], cwd=ROOT, check=True)


def test_more_generated_nodes_of_onnx_runtime():
    subprocess.run([sys.executable, "-m", "tests.differential.microsoft", "30", "500"], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", FUZZERS)
def test_a_fuzzer_finds_nothing(name):
    # From a fresh process, since libFuzzer counts its parent's peak memory against its own limit.
    words = [sys.executable, "-m", "tests.fuzz", name, "--seconds=30", "--seed=1"]
    subprocess.run(words, cwd=ROOT, check=True)
