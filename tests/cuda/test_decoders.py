"""Each kind of state and of attention on the emulator, against NumPy and transformers."""

import json

import numpy as np
import pytest

from tests.command.decoders import GROUPED, Decoder
from tests.command.hybrids import Convolution, DeltaRule, Hybrid
from tests.command.paging import assert_scored, draw_prompts, generate, logprobs_in, scored, tokens_in
from tests.command.seq2seq import DECODER, EXPORTS, recorded

DECODERS = {
    "sinks": Decoder(sinks=True, windows=(0, 6), **GROUPED),
    "alibi by key": Decoder(alibi="key", layers=1),
    "alibi by distance": Decoder(alibi="distance", windows=(0, 9), softcap=5.0, sinks=True),
    "a hybrid": Hybrid(first=DeltaRule(), last=Convolution(taps=2), layers=1),
}


@pytest.fixture
def page(tilefuse):
    def compile_for_gpu(model):
        tilefuse("compile", model, "-o", "model.plan", "--paged-kv", "--target=cuda")
        steps = json.loads(tilefuse("inspect", "model.plan", "--json").stdout)["steps"]
        assert {step["device"] for step in steps} == {"cuda"}

    return compile_for_gpu


@pytest.mark.parametrize("name", DECODERS)
def test_logprobs_are_those_of_numpy(tilefuse, build, page, name):
    DECODERS[name].build(build)
    page("model.onnx")
    [prompt] = draw_prompts(Decoder.vocabulary, 13)
    prompts = [prompt, [*prompt, 1, 2]]
    report = scored(tilefuse, prompts, 3, "--kv-block-size", 4, "--max-sequences", 1)
    assert_scored(DECODERS[name], prompts, report, 3)
    assert report["cached_tokens"] == 12


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_experts_give_the_tokens_of_transformers(tilefuse, page, name):
    page(EXPORTS / name / "model.onnx")
    expected = json.loads((EXPORTS / name / "expected.json").read_text())
    assert generate(tilefuse, [expected["prompt"]], 5) == [expected["tokens"][:5]]


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_encoder_decoders_give_the_logprobs_of_transformers(tilefuse, tmp_path, page, name):
    page(EXPORTS / name / DECODER)
    request = recorded(name)[0]
    np.savez(tmp_path / "inputs.npz", **request.inputs)
    report = scored(tilefuse, [request.prompt], 5, "-i", "inputs.npz")
    assert tokens_in(report) == [request.tokens[:5]]
    np.testing.assert_allclose(logprobs_in(report), [request.logprobs[:5]], rtol=0, atol=1e-4)
