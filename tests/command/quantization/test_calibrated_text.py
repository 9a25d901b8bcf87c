"""Models of text, which need no samples, and `tilefuse compare` on them."""

import re

import numpy as np
import pytest

from tests.command.generation.test_generate_exports import EXPORTS, saved_runs

DIVERGENCE = r"on (\d+) tokens of (.+): KL divergence (\S+), perplexity (\S+) from (\S+), .* token (\S+)%"


def divergence_in(text):
    tokens, source, *numbers = re.search(DIVERGENCE, text).groups()
    return int(tokens), source, *map(float, numbers)


@pytest.fixture
def compiled(tilefuse):
    return lambda name, *flags: (
        tilefuse("compile", EXPORTS / f"{name}.onnx", "-o", "model.plan", *flags).stdout
    )


@pytest.fixture
def compared(tilefuse):
    return lambda name, *flags: tilefuse("compare", EXPORTS / f"{name}.onnx", "model.plan", *flags).stdout


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "llama_dynamo"])
def test_a_decoder_calibrates_on_its_own_text(compiled, compared, name):
    compiled(name, "--quantize", "int4", "--rounding", "nearest")
    nearest = divergence_in(compared(name))[2]
    _, source, reported, *_ = divergence_in(compiled(name, "--quantize", "int4"))
    measured = divergence_in(compared(name))[2]
    assert source == "its own text"
    assert measured < 0.85 * nearest
    assert reported == pytest.approx(measured, rel=0.3)


@pytest.mark.parametrize("flags", ["", "--paged-kv", "--paged-kv --tensor-parallel 2"])
def test_compare_gives_the_figures_that_numpy_does(tilefuse, tmp_path, random, compiled, compared, flags):
    tokens, quantizing = random.integers(256, size=(1, 50)), ["--quantize", "int3"]
    pasts = {
        name: value[:1, :, :0] for name, value in next(saved_runs("gemma2"))[0].items() if value.ndim == 4
    }
    np.savez(tmp_path / "inputs.npz", input_ids=tokens, attention_mask=np.ones_like(tokens), **pasts)

    def logarithms(*flags):
        tilefuse("run", EXPORTS / "gemma2.onnx", "-i", "inputs.npz", "-o", ".", *flags)
        logits = np.load(tmp_path / "logits.npy")[0].astype(float)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    exact, rounded = logarithms(), logarithms(*quantizing)
    perplexities = [np.exp(-each[range(49), tokens[0, 1:]].mean()) for each in (rounded, exact)]
    expected = [(np.exp(exact) * (exact - rounded)).sum(axis=1).mean(), *perplexities]

    # Padding on either side does not count.
    np.savez(
        tmp_path / "samples.npz", input_ids=np.pad(tokens[0], 3), attention_mask=np.pad(np.ones(50, bool), 3)
    )
    compiled("gemma2", *quantizing, *flags.split())
    report = compared("gemma2", "--samples", "samples.npz")
    count, _, *figures, agreement = divergence_in(report)
    assert count == 50
    assert figures == pytest.approx(expected, rel=5e-3)
    assert agreement == pytest.approx(100 * (exact.argmax(axis=1) == rounded.argmax(axis=1)).mean())
    assert "The largest errors" in report


def test_a_past_whose_width_is_a_symbol_is_filled_in(compiled):
    assert divergence_in(compiled("llama_genai_int4", "--quantize", "int4"))[1] == "its own text"


@pytest.mark.parametrize("name", ["gpt2", "bert", "bert_sdpa"])
def test_a_long_text_is_cut_to_the_models_positions(compiled, tmp_path, random, name):
    np.savez(tmp_path / "samples.npz", random.integers(100, size=1024))
    assert re.search(
        r"on 128 \w+ of the samples", compiled(name, "--quantize", "int4", "--calibration", "samples.npz")
    )


def test_an_encoder_gets_random_tokens_and_a_cosine(compiled, compared):
    assert "on random tokens. Typical inputs" in compiled("bert", "--quantize", "int4")
    assert 0.95 < float(re.search(r"mean cosine (\S+),", compared("bert"))[1]) < 1


def test_a_token_outside_the_vocabulary_is_refused(tilefuse, tmp_path):
    np.savez(tmp_path / "samples.npz", input_ids=np.full((8, 8), 256))
    flags = "--quantize", "int4", "--calibration", "samples.npz"
    assert "token 256" in tilefuse("compile", EXPORTS / "llama.onnx", "-o", "p", *flags, status=1).stderr
