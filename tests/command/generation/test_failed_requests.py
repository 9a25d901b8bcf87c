"""A request that the model cannot run ends alone, and the others get the tokens that they would have had."""

import json

import numpy as np
import pytest

from tests.command.paging import draw_prompts, generate, prompt_flags
from tests.command.poison import CAUSE, POISONED, compile_with_poison

PROMPTS = draw_prompts(POISONED.vocabulary, 5, 1, 16, 9, 3)
COUNT = 12


def ends_of(prompts, results, poison):
    """A sequence fails in the step that reads the token, which is the one after it was picked."""
    for prompt, tokens in zip(prompts, results):
        if poison in prompt:
            yield [], "failed"
        elif poison in tokens[:-1]:
            yield tokens[: tokens.index(poison) + 1], "failed"
        else:
            yield tokens, "length"


@pytest.fixture(scope="module")
def case():
    """A token that is in one prompt, and that another sequence picks on its way."""
    results = [POISONED.greedy(prompt, COUNT) for prompt in PROMPTS]
    poison = results[0][3]
    prompts = [*PROMPTS, [*PROMPTS[2], poison, 1]]
    expected = list(ends_of(prompts, [*results, []], poison))
    assert {(bool(tokens), finish) for tokens, finish in expected} == {
        (True, "length"),
        (True, "failed"),
        (False, "failed"),
    }
    return poison, prompts, expected


def assert_ends(result, expected):
    sequences = json.loads(result.stdout)["sequences"]
    assert [(sequence["tokens"], sequence["finish"]) for sequence in sequences] == expected
    for place, sequence in enumerate(sequences):
        has_failed = sequence["finish"] == "failed"
        assert (CAUSE in sequence.get("error", "")) == has_failed
        assert (f"prompt {place}: after" in result.stderr) == has_failed


@pytest.mark.parametrize(
    "flags", ["", "--speculate 3", "--prompt-chunk 4", "--max-sequences 2 --kv-blocks 6", "--repeat 2"]
)
def test_only_those_that_read_the_token_fail(build, tilefuse, case, flags):
    poison, prompts, expected = case
    compile_with_poison(build, poison)
    words = [*prompt_flags(prompts), "--max-new-tokens", COUNT, "--json", *flags.split()]
    assert_ends(tilefuse("generate", "model.plan", *words, status=1), expected)


def test_ranks_go_on_together(build, launcher, case):
    poison, prompts, expected = case
    compile_with_poison(build, poison, "--tensor-parallel", 2)
    words = [*prompt_flags(prompts), "--max-new-tokens", COUNT, "--json"]
    assert_ends(launcher(2, "generate", "model.plan", *words, status=1), expected)


def test_the_others_keep_their_draws(build, tilefuse):
    warm = ["--temperature", 1, "--seed", 4]
    POISONED.build(build).compile("--paged-kv")
    results = generate(tilefuse, PROMPTS, COUNT, *warm)
    expected = list(ends_of(PROMPTS, results, results[1][4]))
    assert {finish for _, finish in expected} == {"failed", "length"}
    compile_with_poison(build, results[1][4])
    words = [*prompt_flags(PROMPTS), "--max-new-tokens", COUNT, "--json", *warm]
    assert_ends(tilefuse("generate", "model.plan", *words, status=1), expected)


def test_a_draft_that_cannot_run_ends_nothing(build, tilefuse):
    """The token is safe early in a sequence, where the draft is copied from, and fails from position 4 on."""
    prompt = next(
        tokens
        for first in range(POISONED.vocabulary)
        for tokens in ([first, second, 7, 9, first] for second in range(POISONED.vocabulary))
        if 7 not in tokens[:2]
        and POISONED.greedy(tokens, 1) == [tokens[1]]
        and 7 not in POISONED.greedy(tokens, 4)
    )
    limits = np.zeros(POISONED.vocabulary, np.int64)
    limits[7] = 1
    edit = (
        "embedded = Gather(embedding, input_ids)",
        """limit = Gather(limits, input_ids)  excess = Mul(limit, position_ids)  shift = Gather(zeros, excess)
           at = Add(input_ids, shift)  embedded = Gather(embedding, at)""",
    )
    POISONED.build(build, edit, tensors={"limits": limits, "zeros": np.zeros(4, np.int64)}).compile(
        "--paged-kv"
    )
    tilefuse("generate", "model.plan", *prompt_flags([[*prompt, 7]]), status=1)
    assert generate(tilefuse, [prompt], 4, "--speculate", 2) == [POISONED.greedy(prompt, 4)]


def test_ranks_with_different_requests_fail(build, mpirun):
    POISONED.build(build).compile("--paged-kv", "--tensor-parallel", 2)
    words = (["generate", "model.plan", "--prompt", prompt] for prompt in ("1,2", "1,3"))
    assert "starting sequence 0, whose request" in mpirun.each(*words, status=1).stderr
