"""A decoder whose cache cannot be paged generates one sequence at a time, from the graph as it is."""

import json

import numpy as np
import onnx
import pytest

from tests.command.decoders import DECODERS, UNPAGEABLE, Decoder, trimming
from tests.command.paging import UNPAGED, assert_scored, draw_prompts, generate, prompt_flags, scored
from tests.command.sharding import reference

LLAMA = DECODERS["llama"]
PROMPTS = draw_prompts(LLAMA.vocabulary, 5, 1, 20)
COUNT = 16
SEES_ALL = "LessOrEqual(key_places, query_places)", "GreaterOrEqual(key_places, zero)"


@pytest.mark.parametrize(
    "name", ["llama", "learned positions", "operators with no mask or positions", "grouped"]
)
def test_it_says_why_and_gives_the_tokens_of_numpy(tilefuse, build, name):
    DECODERS[name].build(build, UNPAGEABLE).compile("--paged-kv")
    flags = ["--max-new-tokens", COUNT, "--logprobs", 0, "--json", "--speculate", 3, "--prompt-chunk", 2]
    result = tilefuse("generate", "model.plan", *prompt_flags(PROMPTS), *flags)
    assert UNPAGED in result.stderr and "largest" in result.stderr
    report = json.loads(result.stdout)
    assert_scored(DECODERS[name], PROMPTS, report, COUNT)
    assert report["steps"] == len(PROMPTS) * COUNT


def test_on_two_ranks(build, launcher):
    LLAMA.build(build, UNPAGEABLE).compile("--paged-kv", "--tensor-parallel", 2)
    flags = ["--max-new-tokens", COUNT, "--logprobs", 0, "--json"]
    report = json.loads(launcher(2, "generate", "model.plan", *prompt_flags(PROMPTS), *flags).stdout)
    assert_scored(LLAMA, PROMPTS, report, COUNT)


def test_a_model_that_takes_one_token_at_a_time(tilefuse, build):
    LLAMA.build(build, shapes={"input_ids": ["batch", 1], "position_ids": ["batch", 1]}).compile("--paged-kv")
    assert_scored(LLAMA, PROMPTS, scored(tilefuse, PROMPTS, COUNT), COUNT)


def test_a_model_that_trims_its_cache_to_its_window(tilefuse, build):
    decoder = Decoder(windows=(8, 8))
    decoder.build(build, *trimming("back, end"), UNPAGEABLE, tensors={"back": np.int64([-7])})
    assert_scored(decoder, PROMPTS, scored(tilefuse, PROMPTS, COUNT, file="model.onnx"), COUNT)


def test_a_prompt_that_sees_all_of_itself(tilefuse, build):
    model = LLAMA.build(build, SEES_ALL)
    tokens, start = list(PROMPTS[2]), 0
    pasts = [np.zeros((1, LLAMA.kv_heads, 0, LLAMA.width), np.float32)] * len(LLAMA.pasts)
    for _ in range(COUNT):
        inputs = {
            "input_ids": tokens[start:],
            "attention_mask": [1] * len(tokens),
            "position_ids": range(start, len(tokens)),
        }
        inputs = {name: np.int64([value]) for name, value in inputs.items()}
        logits, *pasts = reference(model, **inputs, **dict(zip(LLAMA.pasts, pasts)))
        start = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    assert tokens[-COUNT:] != LLAMA.greedy(PROMPTS[2], COUNT)
    assert generate(tilefuse, PROMPTS[2:], COUNT, file="model.onnx") == [tokens[-COUNT:]]


def save_without_past(build, *edits):
    model = LLAMA.build(build, *LLAMA.without_past, *edits)
    del model.proto.graph.input[-len(LLAMA.pasts) :], model.proto.graph.output[1:]
    onnx.save(model.proto, model.folder / "model.onnx")


def test_a_model_without_a_past_reads_the_whole_sequence_again(tilefuse, build):
    save_without_past(build)
    assert_scored(LLAMA, PROMPTS, scored(tilefuse, PROMPTS, COUNT, file="model.onnx"), COUNT)


def test_one_that_also_sees_later_tokens_is_no_decoder(tilefuse, build):
    save_without_past(build, SEES_ALL)
    assert "no decoder" in tilefuse("generate", "model.onnx", "--prompt", 1, status=1).stderr


def test_a_sequence_that_fails_does_not_harm_the_next(tilefuse, build):
    LLAMA.build(build, UNPAGEABLE, tensors={"embedding": LLAMA.weights["embedding"][:60]})
    flags = [*prompt_flags([[1, 60], [1, 2]]), "--max-new-tokens", 3, "--json"]
    failed, good = json.loads(tilefuse("generate", "model.onnx", *flags, status=1).stdout)["sequences"]
    assert (failed["finish"], good["tokens"]) == ("failed", LLAMA.greedy([1, 2], 3))
