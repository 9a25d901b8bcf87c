"""Penalties, biases, masks, log-probabilities and `n`, against a NumPy model of each."""

import json
import math
import re
import subprocess

import numpy as np
import pytest
from tilefuse import Generator, compile

from tests.command.decoders import Decoder, softmax
from tests.command.model import Model
from tests.command.paging import draw_prompts, prompt_flags
from tests.python.common import raises

# It falls into loops, which give the penalties something to do.
LOOPING = Decoder(attention_gain=0.2)
PROMPTS = draw_prompts(LOOPING.vocabulary, 5, 1, 40)
COUNT = 30
FAVOURITE = LOOPING.greedy(PROMPTS[0], 1)[0]
STEERED = [
    {"repetition_penalty": 1.5},
    {"repetition_penalty": 0.6},
    {"presence_penalty": 0.7},
    {"presence_penalty": -0.7},
    {"frequency_penalty": 0.3},
    {"logit_bias": {FAVOURITE: -math.inf, 60: 1.5, 0: -0.5}},
    {"allowed_tokens": [0, 31, 32, 60]},
    # The order matters: the bias is not divided, and neither are the other penalties.
    {
        "repetition_penalty": 2,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.2,
        "logit_bias": {3: 2.5, 4: 100},
        "allowed_tokens": [1, 2, 3, 40, 50],
    },
]


def steered(
    prompt,
    count=COUNT,
    repetition_penalty=1,
    presence_penalty=0,
    frequency_penalty=0,
    logit_bias=(),
    allowed_tokens=range(LOOPING.vocabulary),
    allows=lambda last, token: True,
):
    """The likeliest tokens under these options."""
    tokens, (rows, caches) = [], LOOPING.forward(prompt)
    for _ in range(count):
        logits, seen = rows[-1], np.unique(prompt + tokens)
        logits[seen] *= np.where(logits[seen] > 0, 1 / repetition_penalty, repetition_penalty)
        counts = np.bincount(np.int64(tokens), minlength=len(logits))
        logits -= presence_penalty * (counts > 0) + frequency_penalty * counts
        for token in logit_bias:
            logits[token] += logit_bias[token]
        last = tokens[-1] if tokens else None
        tokens.append(max((token for token in allowed_tokens if allows(last, token)), key=logits.__getitem__))
        rows, caches = LOOPING.forward(tokens[-1:], caches)
    return tokens


def flags_for(options):
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            yield from (f"{flag}={token}={bias}" for token, bias in value.items())
        else:
            yield f"{flag}={','.join(map(str, value)) if isinstance(value, list) else value}"


def mask_of(tokens):
    return np.packbits(np.isin(range(64), list(tokens)), bitorder="little").view("<u4")


def assert_logprobs(actual, tokens, logits, top):
    expected = np.log(softmax(logits))
    assert [one["token"] for one in actual] == tokens
    np.testing.assert_allclose(
        [one["logprob"] for one in actual], expected[range(len(tokens)), tokens], atol=1e-4
    )
    for one, row in zip(actual, expected, strict=True):
        best = np.argsort(-row)[:top]
        assert [token for token, _ in one["top"]] == best.tolist()
        np.testing.assert_allclose([logprob for _, logprob in one["top"]], row[best], atol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("looping")


@pytest.fixture(scope="module")
def plan(folder):
    LOOPING.build(lambda *arguments: Model(None, folder, *arguments))
    plan = compile(folder / "model.onnx", paged_kv=True)
    plan.save(folder / "model.plan")
    return plan


@pytest.fixture
def generator(plan):
    return Generator(plan, threads=1)


@pytest.fixture
def run_command(tilefuse, plan, folder):
    return lambda *flags, **options: tilefuse("generate", folder / "model.plan", *flags, **options)


@pytest.fixture
def sequences_of(run_command):
    return lambda *flags: json.loads(run_command(*flags, "--json").stdout)["sequences"]


@pytest.mark.parametrize("options", STEERED, ids=lambda options: " ".join(flags_for(options)))
def test_penalties_biases_and_allowed_tokens(plan, sequences_of, options):
    expected = [steered(prompt, **options) for prompt in PROMPTS]
    assert expected != [steered(prompt) for prompt in PROMPTS]
    for how in {}, {"speculate": 4}, {"kv_blocks": 18, "kv_block_size": 4, "prompt_chunk": 7}:
        results = Generator(plan, threads=1, **how).generate(PROMPTS, max_new_tokens=COUNT, **options)
        assert [result.tokens for result in results] == expected
    sequences = sequences_of(*prompt_flags(PROMPTS), "--max-new-tokens", COUNT, *flags_for(options))
    assert [sequence["tokens"] for sequence in sequences] == expected


def test_each_request_of_a_batch_has_its_own_options(generator):
    tokens = {generator.add(PROMPTS[0], max_new_tokens=COUNT, **options): [] for options in STEERED}
    while not generator.is_idle():
        for progress in generator.step():
            tokens[progress.sequence] += progress.tokens
    assert list(tokens.values()) == [steered(PROMPTS[0], **options) for options in STEERED]


@pytest.mark.parametrize(
    "options",
    [{"min_p": 0.3}, {"min_p": 0.3, "temperature": 2}, {"min_p": 1}, {"min_p": 0.1, "top_k": 3}],
    ids=str,
)
def test_min_p(generator, sequences_of, options):
    options = {"temperature": 1, "seed": 0, "max_new_tokens": 1} | options
    weights = softmax(LOOPING.logits(PROMPTS[0])[-1] / options["temperature"])
    weights *= weights >= max(options["min_p"] * weights.max(), np.sort(weights)[-options.get("top_k", 0)])
    drawn = [result.tokens for result in generator.generate(PROMPTS[:1], n=1000, **options)]
    shares, counts = weights / weights.sum(), np.bincount(np.ravel(drawn), minlength=len(weights))
    assert (np.abs(counts - 1000 * shares) <= 4.5 * np.sqrt(1000 * shares * (1 - shares))).all(), counts
    sequences = sequences_of(*prompt_flags(PROMPTS[:1]), "-n", 1000, *flags_for(options))
    assert [sequence["tokens"] for sequence in sequences] == drawn


def test_a_bias_counts_before_the_temperature(generator):
    options = {"allowed_tokens": [5, 6], "logit_bias": {5: 3}, "temperature": 4, "max_new_tokens": 1}
    share = softmax((LOOPING.logits(PROMPTS[0])[-1, 5:7] + np.array([3, 0])) / 4)[0]
    drawn = [result.tokens for result in generator.generate(PROMPTS[:1], n=1000, seed=0, **options)]
    assert drawn.count([5]) + drawn.count([6]) == 1000
    assert abs(drawn.count([5]) - 1000 * share) < 4.5 * math.sqrt(1000 * share * (1 - share))


@pytest.mark.parametrize(
    "options", [{"logit_bias": {9: 1e300}}, {"allowed_tokens": [9], "temperature": 1e308}]
)
def test_extreme_values_leave_one_token(generator, options):
    [result] = generator.generate(PROMPTS[:1], max_new_tokens=5, **options)
    assert (result.tokens, result.finish) == ([9] * 5, "length")


def test_a_sequence_that_may_pick_nothing_fails(generator):
    [result] = generator.generate(PROMPTS[:1], allowed_tokens=[9], logit_bias={9: -math.inf})
    assert (result.tokens, result.finish, result.error) == ([], "failed", "no token is allowed")


@pytest.mark.parametrize(
    "how", [{}, {"speculate": 3, "prompt_chunk": 7, "kv_blocks": 18, "kv_block_size": 4}]
)
@pytest.mark.parametrize("top", [0, 3, 20])
def test_logprobs_are_those_of_the_model_itself(plan, sequences_of, top, how):
    options = {"max_new_tokens": COUNT, "temperature": 0.3, "seed": 0, "allowed_tokens": [1, 2, 3]}
    options |= {"logprobs": top, "prompt_logprobs": top}
    generator = Generator(plan, threads=1, **how)
    generator.generate(PROMPTS, max_new_tokens=1)  # A prompt that is cached must still be scored.
    results = [
        {
            "tokens": one.tokens,
            "logprobs": [*map(vars, one.logprobs)],
            "prompt_logprobs": [*map(vars, one.prompt_logprobs)],
        }
        for one in generator.generate(PROMPTS, **options)
    ]
    results += sequences_of(*prompt_flags(PROMPTS), *flags_for(options | how))
    for prompt, result in zip(PROMPTS * 2, results, strict=True):
        logits = LOOPING.logits(prompt + result["tokens"][:-1])
        assert_logprobs(result.get("prompt_logprobs", []), prompt[1:], logits[: len(prompt) - 1], top)
        assert_logprobs(result["logprobs"], result["tokens"], logits[len(prompt) - 1 :], top)


def test_a_prompt_may_be_scored_without_new_tokens(generator):
    prompt = PROMPTS[2]
    [result] = generator.generate([prompt], max_new_tokens=0, prompt_logprobs=1)
    assert (result.tokens, result.finish) == ([], "length")
    assert_logprobs([*map(vars, result.prompt_logprobs)], prompt[1:], LOOPING.logits(prompt)[:-1], 1)


def test_sample_i_is_that_of_the_seed_plus_i(plan, generator, sequences_of):
    options = {"max_new_tokens": 10, "temperature": 1}
    results = generator.generate(PROMPTS[1:], n=3, seed=7, **options)
    alone = Generator(plan, prefix_cache=False)
    expected = [
        alone.generate([prompt], seed=seed, **options)[0] for prompt in PROMPTS[1:] for seed in (7, 8, 9)
    ]
    assert [(one.seed, one.tokens) for one in results] == [(one.seed, one.tokens) for one in expected]
    assert len({tuple(one.tokens) for one in results}) == 6
    # The two whole blocks of the long prompt are computed once.
    assert [one.cached_tokens for one in results] == [0, 0, 0, 0, 32, 32]
    sequences = sequences_of(*prompt_flags(PROMPTS[1:]), "-n", 3, "--seed", 7, *flags_for(options))
    assert [sequence["tokens"] for sequence in sequences] == [one.tokens for one in expected]


@pytest.mark.parametrize("how", [{}, {"speculate": 3, "kv_blocks": 18, "kv_block_size": 4}])
def test_a_guide_gives_each_token_a_mask(plan, how):
    def allows(last, token):
        return token >= 32 if last is None else token % 3 == (last + 1) % 3

    def guide():
        return lambda last: mask_of(token for token in range(64) if allows(last, token))

    results = Generator(plan, **how).generate(PROMPTS, guide=guide, max_new_tokens=COUNT, presence_penalty=1)
    assert [one.tokens for one in results] == [
        steered(one, presence_penalty=1, allows=allows) for one in PROMPTS
    ]


def test_others_go_on_while_a_guided_sequence_waits_for_its_mask(generator):
    guided, free = generator.add(PROMPTS[0], guided=True), generator.add(PROMPTS[1], max_new_tokens=2)
    assert [progress.sequence for _ in range(4) for progress in generator.step()] == [free, free]
    generator.allow(guided, mask_of([17])[:1])  # Tokens beyond a mask's end are not allowed.
    assert [progress.tokens for _ in range(2) for progress in generator.step()] == [[17]]
    generator.allow(guided, mask_of([]))
    assert [progress.finish for progress in generator.step()] == ["failed"]
    assert generator.is_idle()


def test_a_mask_that_cannot_apply(generator):
    with raises("invalid_argument", "not guided"):
        generator.allow(generator.add([1]), mask_of([1]))
    with raises("invalid_argument", "bool, but must be int32"):
        generator.allow(generator.add([1], guided=True), np.ones(61, bool))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 1.5}, "min.p"),
        ({"min_p": math.nan}, "min.p"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"repetition_penalty": math.inf}, "repetition_penalty is inf"),
        ({"presence_penalty": math.nan}, "presence_penalty is nan"),
        ({"frequency_penalty": -math.inf}, "frequency_penalty is -inf"),
        ({"logit_bias": {61: 1}}, "biased token 61"),
        ({"logit_bias": {1: math.inf}}, "bias is inf"),
        ({"logit_bias": {1: math.nan}}, "bias is nan"),
        ({"logit_bias": {"x": 1}}, "logit.bias"),
        ({"allowed_tokens": [-1]}, "allowed token -1"),
        ({"allowed_tokens": [1.5]}, "allowed.tokens"),
        ({"logprobs": 21}, "logprobs is 21, but must be from 0 to 20"),
        ({"prompt_logprobs": -1}, "prompt_logprobs is -1"),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(generator, command, folder, options, message):
    with raises("invalid_argument", message):
        generator.generate(PROMPTS, **options)
    assert generator.is_idle()
    words = [command, "generate", folder / "model.plan", "--prompt=1", "--json", *flags_for(options)]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    assert result.returncode in (1, 2)
    assert re.search(message, result.stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n is 0, but must be from 1 to 1024"),
        ({"n": 1025}, "n is 1025"),
        ({"n": 1.5}, "n is 1.5"),
        ({"allowed_tokens": []}, "no token is allowed"),
        ({"logit_bias": [1, 2]}, "logit_bias"),
        ({"min_p": "low"}, "min_p"),
        ({"encoder_inputs": {"input_ids": [1]}}, "no encoder"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused(generator, options, message):
    with raises("invalid_argument", message):
        generator.generate(PROMPTS, **options)
    assert generator.is_idle()


def test_the_command_prints_logprobs_only_as_json(run_command):
    assert "--json" in run_command("--prompt", 1, "--logprobs", 1, status=1).stderr
