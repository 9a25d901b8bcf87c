"""The kit's measurements, at tiny sizes on the emulator. Their times mean nothing."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bench.gpu.fitting import CostModel

ROOT = Path(__file__).parents[2]


@pytest.fixture
def kit(tmp_path, library):
    """Runs the script in a kit of links, which lacks the program of the tests."""
    for name, target in [
        ("run", ROOT / "tools" / "gpu_kit.sh"),
        ("bench", ROOT / "bench"),
        ("lib", library.parents[1] / "lib"),
    ]:
        (tmp_path / name).symlink_to(target)

    def run(*parts):
        environment = os.environ | {"LD_PRELOAD": str(library), "OUT": str(tmp_path / "out")}
        words = [tmp_path / "run", "--small", *parts]
        return subprocess.run(words, env=environment, capture_output=True, text=True, check=False)

    return run


def test_the_benchmark_checks_and_times_each_path(kit, tmp_path):
    result = kit("benchmark")
    assert result.returncode == 0, result.stdout
    rows = [line.split(" | ") for line in (tmp_path / "out" / "benchmark.txt").read_text().splitlines()[4:]]
    kernels = {(title[2:].split(",")[0], paths): names for title, paths, names, *_ in rows}
    assert kernels["Attention", "Default"] == "attention"
    assert kernels["Attention", "Trial"] == "cudnn_attention"
    assert "cudnn_attention" in kernels["MiniLM", "Trial"]
    assert "cudnn_convolution" in kernels["ResNet-50", "Trial"]
    assert kernels["Qwen3-4B in int4", "Default"] == "attention, tiled, top_logits"
    assert kernels["float32 + LeakyRelu", "Trial"] == "dots"


def test_tuning_follows_a_part_that_has_failed(kit, tmp_path):
    result = kit("tests", "tune")
    assert result.returncode == 1 and result.stdout.endswith("==> Failed: tests\n"), result.stdout
    timings = list(map(json.loads, (tmp_path / "out" / "timings.jsonl").read_text().splitlines()))
    assert {timing["kernel"] for timing in timings} == {"tiled", "dots", "cublaslt", "cublaslt_fp8"}
    assert len({str(timing.get("tile")) for timing in timings}) > 2
    assert "| products | 28 |" in result.stdout


def test_the_fit_finds_the_weights_that_made_the_timings(random):
    parts, present, true = (
        ["compute", "compute", "memory", "latency"],
        [1, 1, 1, 1],
        np.array([3, 0.5, 2, 0.2]),
    )
    timings = []
    for number, counts in enumerate(random.lognormal(size=(300, 4))):
        costs = counts * true
        terms = list(zip("abcd", parts, present, counts))
        seconds = 1e-6 * (max(costs[0] + costs[1], costs[2]) + costs[3])
        timings.append({"work": str(number % 10), "terms": terms, "seconds": seconds})
    model = CostModel(timings)
    fitted = model.fit()
    np.testing.assert_allclose(fitted / fitted[0], true / true[0], rtol=1e-3)
    assert model.regret(fitted) == 1 < model.regret(model.present_weights)
