"""Optimum's exports of decoders with ALiBi, sinks and experts, against transformers' tokens."""

import json
from pathlib import Path

import pytest

from tests.command.model import collectives
from tests.command.paging import UNPAGED, draw_prompts, logprobs_in, scored, tokens_in

EXPORTS = Path(__file__).parents[1] / "exports"
MIXTURES = ["gpt_oss", "qwen3_moe"]
LAYERS = 2


@pytest.fixture
def page(tilefuse):
    def compile_paged(name, *flags):
        model = EXPORTS / name / "model.onnx"
        assert UNPAGED not in tilefuse("compile", model, "-o", "model.plan", "--paged-kv", *flags).stderr

    return compile_paged


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["bloom", *MIXTURES])
def test_tokens_are_those_of_transformers(tilefuse, page, name, ranks):
    page(name, "--tensor-parallel", ranks)
    expected = json.loads((EXPORTS / name / "expected.json").read_text())
    prompt, count = expected["prompt"], len(expected["tokens"])
    alone = scored(tilefuse, [prompt], count)
    assert tokens_in(alone) == [expected["tokens"]]
    # Beside the long prompt, an expert has hundreds of rows.
    others = draw_prompts(128, 3, 100, 100, 9)
    for flags in "", "--prompt-chunk 3 --speculate 3", "--kv-blocks 31 --kv-block-size 4":
        report = scored(tilefuse, [prompt, *others, prompt], count, *flags.split())
        assert logprobs_in(report)[::5] == logprobs_in(alone) * 2, flags
    assert report["preemptions"] > 0


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_can_be_calibrated(tilefuse, page, name):
    """Its eight first tokens are far enough ahead to survive 8 bits."""
    page(name, "--quantize", "int8", "--rounding", "calibrated")
    expected = json.loads((EXPORTS / name / "expected.json").read_text())
    assert tokens_in(scored(tilefuse, [expected["prompt"]], 8)) == [expected["tokens"][:8]]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_become_indexed_matmuls(tilefuse, page, name, ranks):
    page(name, "--tensor-parallel", ranks)
    report = json.loads(tilefuse("inspect", "model.plan", "--json", "--verify").stdout)
    indexed = [step for step in report["steps"] if "indexed" in step["attributes"]]
    assert len(indexed) == LAYERS * 3  # The gate, the way up and the way down.
    assert all(step["op"] == "MatMul" and step["tuned"] for step in indexed)
    assert not {"TruePositions", "ScatterNd"} & {step["op"] for step in report["steps"]}
    # One after each attention, and one after each mixture.
    reductions = [op for op in collectives(report) if op.endswith("AllReduce")]
    assert reductions == ["MatMulAllReduce"] * (2 * LAYERS if ranks > 1 else 0)
