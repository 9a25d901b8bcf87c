"""Temperature, top-k and top-p. Where a test counts draws its seed is fixed, so it cannot fail by chance."""

import json
import re

import numpy as np
import pytest

from tests.command.decoders import Decoder, softmax
from tests.command.paging import draw_prompts, generate, prompt_flags, report_of, tokens_in

DRAWS = 2000
PROBABILITIES = np.array([0.05, 0.3, 0.02, 0.2, 0.0, 0.1, 0.25, 0.08])
LOOPING = Decoder(attention_gain=0.2)
PROMPTS = draw_prompts(LOOPING.vocabulary, 5, 1, 16, 70)
WARM = ["--temperature", 0.2, "--top-k", 20, "--top-p", 0.95, "--seed", 0]


@pytest.fixture
def constant(build):
    """Compiles a decoder that gives the same logits after any tokens."""

    def make(logits):
        decoder = Decoder(heads=1, kv_heads=1, layers=1, vocabulary=len(logits), context=DRAWS + 1)
        tensors = {"head": 0 * decoder.weights["head"], "bias": np.float32(logits)}
        decoder.build(build, tensors=tensors).compile("--paged-kv")

    return make


@pytest.fixture
def eight(constant):
    with np.errstate(divide="ignore"):
        constant(np.log(PROBABILITIES) + 100)  # Their exponentials overflow float32.


@pytest.fixture
def looping(build):
    LOOPING.build(build).compile("--paged-kv")


def assert_drawn_from(tokens, weights):
    """Each count is within 4.5 standard deviations, which leaves no room where a weight is 0."""
    shares = weights / weights.sum()
    counts = np.bincount(tokens, minlength=len(shares))
    assert (
        np.abs(counts - len(tokens) * shares) <= 4.5 * np.sqrt(len(tokens) * shares * (1 - shares))
    ).all(), counts


@pytest.mark.parametrize(
    ("temperature", "flags", "kept"),
    [
        (1, "", range(8)),
        (0.5, "", range(8)),
        (3, "", range(8)),
        (1, "--top-k 1", [1]),
        (1, "--top-k 3", [1, 6, 3]),
        (1, "--top-k 100", range(8)),
        (1, "--top-p 0.01", [1]),
        (1, "--top-p 0.54", [1, 6]),
        (1, "--top-p 0.56", [1, 6, 3]),
        # Top-p counts within the top k, and after the temperature.
        (1, "--top-k 3 --top-p 0.7", [1, 6]),
        (0.5, "--top-p 0.7", [1, 6]),
    ],
)
def test_the_distribution(tilefuse, eight, temperature, flags, kept):
    (tokens,) = generate(tilefuse, [[0]], DRAWS, "--temperature", temperature, "--seed", 1, *flags.split())
    assert_drawn_from(tokens, PROBABILITIES ** (1 / temperature) * np.isin(range(8), kept))


def test_draws_are_independent(tilefuse, eight):
    (tokens,) = np.array(generate(tilefuse, [[0]], DRAWS, "--temperature", 1, "--seed", 0))
    assert_drawn_from(tokens[::2] * 8 + tokens[1::2], np.outer(PROBABILITIES, PROBABILITIES).ravel())


def test_neighbouring_seeds_are_independent(tilefuse, eight):
    one, other = (
        np.array(generate(tilefuse, [[0]], DRAWS, "--temperature", 1, "--seed", seed)[0]) for seed in (0, 1)
    )
    for pairs in one * 8 + other, one[1:] * 8 + other[:-1], one[:-1] * 8 + other[1:]:
        assert_drawn_from(pairs, np.outer(PROBABILITIES, PROBABILITIES).ravel())


def test_top_p_that_keeps_much_of_a_large_vocabulary(tilefuse, constant, random):
    logits = np.float32(random.permutation(np.linspace(0, -3, 5003)))
    constant(logits)
    (tokens,) = generate(tilefuse, [[0]], DRAWS, "--temperature", 1, "--top-p", 0.8, "--seed", 0)
    # Where each token begins among the probabilities, likeliest first.
    order = np.argsort(-logits)
    shares = softmax(logits[order].astype(np.float64))
    starts = (shares.cumsum() - shares)[np.argsort(order)][tokens]
    assert 0.79 < starts.max() < 0.8001
    assert_drawn_from(np.minimum(starts // 0.1, 7).astype(int), np.ones(8))


def test_of_equal_logits_greedy_takes_the_first(tilefuse, constant):
    constant(np.isin(range(100), [37, 38, 70, 99]))
    assert generate(tilefuse, [[0]], 2) == [[37, 37]]
    assert len(set(generate(tilefuse, [[0]], 100, "--temperature", 1, "--top-k", 2)[0])) == 2


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature 0 --top-k 5 --top-p 0.9 --seed 3",
        "--temperature 5 --top-k 1",
        "--temperature 5 --top-p 1e-9",
        "--temperature 1e-9",
        "--temperature 1e-300",
    ],
)
def test_settings_that_leave_one_token_are_greedy(tilefuse, looping, flags):
    assert generate(tilefuse, PROMPTS, 20, *flags.split()) == [
        LOOPING.greedy(prompt, 20) for prompt in PROMPTS
    ]


def test_each_token_is_among_the_likeliest_after_those_before_it(tilefuse, looping):
    (tokens,) = generate(
        tilefuse, PROMPTS[:1], 200, "--temperature", 2, "--top-k", 3, "--speculate", 3, "--seed", 0
    )
    logits = LOOPING.logits(PROMPTS[0] + tokens[:-1])[-200:]
    assert set((logits > logits[np.arange(200), tokens][:, None]).sum(-1)) == {0, 1, 2}


def test_the_seed_decides(tilefuse, looping):
    first, again, *others = (
        generate(tilefuse, PROMPTS, 40, *WARM[:-1], seed) for seed in (7, 7, 8, 2**32 + 7)
    )
    assert first == again
    assert first not in others


def test_nothing_else_does(tilefuse, looping):
    alone = [generate(tilefuse, [prompt], 80, *WARM)[0] for prompt in PROMPTS]
    assert alone != generate(tilefuse, PROMPTS, 80)
    for flags in "", "--kv-blocks 50 --kv-block-size 3", "--prompt-chunk 4 --threads 3", "--repeat 2":
        assert generate(tilefuse, PROMPTS, 80, *WARM, *flags.split()) == alone, flags
    report = report_of(tilefuse, PROMPTS, 80, *WARM, "--speculate", 4)
    assert tokens_in(report) == alone
    assert 0 < report["accepted_tokens"] < report["drafted_tokens"]


def test_ranks_draw_the_same_tokens(tilefuse, looping, launcher):
    flags = [*prompt_flags(PROMPTS), "--max-new-tokens", 20, *WARM, "--tensor-parallel", 2, "--json"]
    report = json.loads(launcher(2, "generate", "model.onnx", *flags).stdout)
    assert tokens_in(report) == generate(tilefuse, PROMPTS, 20, *WARM)


def test_without_a_seed_each_sequence_takes_a_fresh_one_that_repeats_it(tilefuse, looping):
    reports = [report_of(tilefuse, PROMPTS[:1] * 2, 30, "--temperature", 5) for _ in range(2)]
    sequences = [sequence for report in reports for sequence in report["sequences"]]
    assert len({tuple(sequence["tokens"]) for sequence in sequences}) == 4
    for sequence in sequences:
        assert float(sequence["seed"]) == sequence["seed"]  # As JavaScript would read it.
        again = report_of(tilefuse, PROMPTS[:1], 30, "--temperature", 5, "--seed", sequence["seed"])
        assert again["sequences"] == [sequence]


def test_ranks_share_a_fresh_seed_and_print_it(tilefuse, looping, launcher):
    flags = [*prompt_flags(PROMPTS[:1]), "--max-new-tokens", 20, "--temperature", 5, "--tensor-parallel", 2]
    first = launcher(2, "generate", "model.onnx", *flags)
    [seed] = re.findall(r"Prompt 0 was sampled with --seed (\d+)", first.stderr)
    assert tilefuse("generate", "model.onnx", *flags, "--seed", seed).stdout == first.stdout
