"""Each kind of state and of attention, against NumPy. How a sequence is run changes no bit of its logits."""

import json

import numpy as np
import pytest

from tests.command.decoders import GROUPED, UNPAGEABLE, Decoder
from tests.command.hybrids import Convolution, DeltaRule, Hybrid
from tests.command.paging import (
    UNPAGED,
    assert_scored,
    draw_prompts,
    logprobs_in,
    prompt_flags,
    scored,
    tokens_in,
)

# With weak attention they repeat themselves, so that drafts are both right and wrong.
WEAK = {"attention_gain": 0.2}
DECODERS = {
    "a window and a full layer": Decoder(windows=(6, 0), **WEAK),
    "two windows": Decoder(windows=(19, 3), **GROUPED, **WEAK),
    "a shared cache": Decoder(shares_cache=True, kv_heads=4, **WEAK),
    "a shared cache with two windows": Decoder(shares_cache=True, windows=(4, 11), **WEAK),
    "a shared cache with one window": Decoder(shares_cache=True, windows=(4, 0), **WEAK),
    "sinks": Decoder(sinks=True, windows=(6, 0), **WEAK),
    "head_sink": Decoder(sinks=True, windows=(0, 6), **GROUPED, **WEAK),
    "alibi by key": Decoder(alibi="key", **WEAK),
    "alibi by distance": Decoder(alibi="distance", windows=(0, 9), softcap=5.0, sinks=True, **WEAK),
    "a delta rule at the end": Hybrid(layers=1, **WEAK),
    "a convolution at the end": Hybrid(first=DeltaRule(), last=Convolution(taps=2), windows=(7, 0), **WEAK),
    "no attention": Hybrid(layers=0),
    "longrope": Decoder(short_length=30, windows=(6, 0), **WEAK),
    "longrope in a hybrid": Hybrid(short_length=30, layers=1, **WEAK),
}
COUNT = 32
# The first three cross the limit of LongRoPE, and the last has many drafts.
PROMPTS = [*draw_prompts(Decoder.vocabulary, 5, 1, 30, 31), [7, 8, 9, 8] * 9]


def assert_same(report, expected):
    assert tokens_in(report) == tokens_in(expected)
    assert logprobs_in(report) == logprobs_in(expected)


@pytest.fixture(params=DECODERS)
def decoder(request):
    return DECODERS[request.param]


@pytest.fixture
def paged(tilefuse, build, decoder):
    def compile_paged(*flags):
        decoder.build(build)
        assert (
            UNPAGED not in tilefuse("compile", "model.onnx", "-o", "model.plan", "--paged-kv", *flags).stderr
        )

    return compile_paged


def test_alone_in_a_batch_in_chunks_and_with_drafts(tilefuse, paged, decoder):
    paged()
    alone = scored(tilefuse, PROMPTS, COUNT, "--max-sequences", 1, "--no-prefix-cache")
    assert_scored(decoder, PROMPTS, alone, COUNT)
    together = scored(tilefuse, PROMPTS, COUNT)
    assert_same(together, alone)
    assert together["steps"] < alone["steps"] / 4
    for flags in "--prompt-chunk 1 --kv-block-size 1", "--prompt-chunk 7 --kv-block-size 5 --threads 3":
        assert_same(scored(tilefuse, PROMPTS, COUNT, *flags.split()), alone)

    # With few tokens to pick from, they all repeat themselves.
    few = ["--allowed-tokens", "7,8,9", "--temperature", 1, "--seed", 0]
    drafted = scored(tilefuse, PROMPTS, COUNT, *few, "--speculate", 4, "--kv-block-size", 3)
    assert_same(drafted, scored(tilefuse, PROMPTS, COUNT, *few))
    assert 0 < drafted["accepted_tokens"] < drafted["drafted_tokens"]


def test_preempted_and_from_the_prefix_cache(tilefuse, paged, decoder):
    paged()
    first = scored(tilefuse, PROMPTS, COUNT, "--no-prefix-cache")
    if decoder.layers:
        blocks = 17 if 0 in decoder.windows[: decoder.layers] else 8
        for flags in [], ["--no-prefix-cache"], ["--speculate", 2, "--prompt-chunk", 9]:
            squeezed = scored(tilefuse, PROMPTS, COUNT, "--kv-blocks", blocks, "--kv-block-size", 4, *flags)
            assert_same(squeezed, first)
            assert squeezed["preemptions"] > 0

    # The same prompt again, the conversation's next turn, and twice one that leaves the prompt on the way.
    prompt, reply = PROMPTS[-1], tokens_in(first)[-1]
    prompts = [prompt, prompt, [*prompt, *reply, 3], [*prompt[:33], 1, 2, 3, 4], [*prompt[:33], 5, 6, 7, 8]]
    cached = scored(tilefuse, prompts, COUNT, "--kv-block-size", 4, "--max-sequences", 1)
    assert_scored(decoder, prompts, cached, COUNT)
    assert cached["cached_tokens"] == 32 + 64 + 32 + 32
    assert_same(scored(tilefuse, prompts, COUNT, "--kv-block-size", 4), cached)
    assert_same(scored(tilefuse, prompts, COUNT, "--no-prefix-cache"), cached)


def test_on_two_ranks(tilefuse, paged, decoder):
    paged("--tensor-parallel", 2)
    report = scored(tilefuse, PROMPTS, COUNT)
    assert_scored(decoder, PROMPTS, report, COUNT)
    flags = ["--kv-blocks", 17, "--kv-block-size", 4, "--speculate", 2, "--prompt-chunk", 9]
    assert_same(scored(tilefuse, PROMPTS, COUNT, *flags), report)


def test_ranks_in_processes_of_their_own(build, mpirun):
    decoder = DECODERS["a convolution at the end"]
    decoder.build(build).compile("--paged-kv", "--tensor-parallel", 2)
    flags = ["--max-new-tokens", COUNT, "--logprobs", 0, "--kv-blocks", 17, "--kv-block-size", 4, "--json"]
    report = json.loads(mpirun(2, "generate", "model.plan", *prompt_flags(PROMPTS), *flags).stdout)
    assert_scored(decoder, PROMPTS, report, COUNT)
    assert report["preemptions"] > 0


@pytest.mark.parametrize(
    "name", ["sinks", "head_sink", "alibi by key", "a convolution at the end", "no attention"]
)
def test_unpaged(tilefuse, build, name):
    DECODERS[name].build(build, UNPAGEABLE)
    assert UNPAGED in tilefuse("compile", "model.onnx", "-o", "model.plan", "--paged-kv").stderr
    assert_scored(DECODERS[name], PROMPTS, scored(tilefuse, PROMPTS, COUNT), COUNT)


@pytest.mark.parametrize("name", ["longrope", "longrope in a hybrid"])
def test_unpaged_longrope_starts_again_where_its_config_says(tilefuse, tmp_path, build, name):
    DECODERS[name].build(build, UNPAGEABLE)
    config = {"original_max_position_embeddings": 30, "rope_scaling": {"long_factor": [2.0]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert UNPAGED in tilefuse("compile", "model.onnx", "-o", "model.plan", "--paged-kv").stderr
    assert_scored(DECODERS[name], PROMPTS, scored(tilefuse, PROMPTS, COUNT), COUNT)


@pytest.mark.parametrize("name", ["a shared cache with two windows", "sinks", "longrope in a hybrid"])
def test_a_cache_of_int8_is_close_and_keeps_its_bits(tilefuse, build, name):
    DECODERS[name].build(build).compile("--paged-kv", "--kv-type", "int8")
    report = scored(tilefuse, PROMPTS, COUNT)
    assert_scored(DECODERS[name], PROMPTS, report, COUNT, tolerance=0.05)
    flags = "--kv-block-size", 5, "--prompt-chunk", 3, "--speculate", 2, "--threads", 3
    assert_same(scored(tilefuse, PROMPTS, COUNT, *flags), report)


@pytest.mark.parametrize("name", ["sinks", "head_sink", "alibi by key", "alibi by distance"])
def test_past_a_chunk_of_keys(tilefuse, build, name):
    """Threads share the keys of a long sequence, and merge their parts of the softmax."""
    DECODERS[name].build(build).compile("--paged-kv")
    prompts = draw_prompts(Decoder.vocabulary, 250, 540)
    report = scored(tilefuse, prompts, 12, "--threads", 1)
    assert_scored(DECODERS[name], prompts, report, 12)
    assert_same(scored(tilefuse, prompts, 12, "--threads", 5, "--prompt-chunk", 100), report)


def test_a_windowed_layer_frees_its_blocks(tilefuse, build):
    block_bytes = 4 * 2 * Decoder.kv_heads * Decoder.width * 4  # The keys and values of one layer.
    flags = ["--kv-block-size", 4, "--no-prefix-cache"]
    Decoder(windows=(6, 0)).build(build).compile("--paged-kv")
    assert scored(tilefuse, [[1]], 399, *flags)["cache_bytes"] == (100 + 3) * block_bytes


def test_with_only_windows_a_sequence_may_be_longer_than_the_pool(tilefuse, build):
    decoder, prompts = Decoder(windows=(6, 3)), draw_prompts(Decoder.vocabulary, 100, 3)
    decoder.build(build).compile("--paged-kv")
    assert_scored(decoder, prompts, scored(tilefuse, prompts, 90, "--kv-block-size", 4, "--kv-blocks", 3), 90)


def test_a_saved_plan_declares_its_states(build):
    decoder = Hybrid(windows=(6, 0), short_length=30)
    declared = decoder.build(build).inspect("--paged-kv")["decoder"]
    assert {state["input"]: (state["kind"], state["window"]) for state in declared["states"]} == {
        **dict.fromkeys(["past_state_first", "past_state_last"], ("recurrent", 0)),
        **dict.fromkeys(["past_key_0", "past_value_0"], ("windowed", 6)),
        **dict.fromkeys(["past_key_1", "past_value_1"], ("paged", 0)),
    }
    assert (declared["vocabulary"], declared["context"], declared["restart_length"]) == (61, 600, 30)


def test_a_shared_cache_is_kept_once(tilefuse, build):
    Decoder(shares_cache=True).build(build).compile("--paged-kv")
    assert scored(tilefuse, [[1]], 16)["cache_bytes"] == 16 * 2 * Decoder.kv_heads * Decoder.width * 4


def test_crossing_the_limit_of_longrope_changes_earlier_logits():
    """Otherwise the tests here would pass if a sequence were not computed again."""
    decoder, tokens = DECODERS["longrope"], PROMPTS[3]
    assert np.abs(decoder.logits(tokens)[:30] - decoder.logits(tokens[:30])).max() > 0.01
