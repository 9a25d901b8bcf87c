"""Optimum's decoders with `use_cache_branch`: one graph for the prompt, and one for each token after it."""

import numpy as np
import pytest

from tests.command.decoders import UNPAGEABLE, Decoder
from tests.command.paging import UNPAGED, assert_scored, draw_prompts, logprobs_in, scored

DECODER = Decoder(attention_gain=0.2, positions="past")
PROMPTS = draw_prompts(DECODER.vocabulary, 5, 1, 30)
COUNT = 30
CAUSAL = "causal = LessOrEqual(key_places, query_places)"
# A graph that was traced on one token has no later keys to hide.
UNMASKED = CAUSAL, "causal = GreaterOrEqual(key_places, zero)"


@pytest.fixture
def merged(tilefuse, build):
    """Gives what the compiler says."""

    def compile_merged(*flags, **options):
        DECODER.build_merged(build, **options)
        return tilefuse("compile", "model.onnx", "-o", "model.plan", "--paged-kv", *flags).stderr

    return compile_merged


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("later", [[], [UNMASKED]], ids=["masked", "unmasked"])
def test_it_is_paged(tilefuse, merged, later, ranks):
    assert UNPAGED not in merged("--tensor-parallel", ranks, later=later)
    report = scored(tilefuse, PROMPTS, COUNT)
    assert_scored(DECODER, PROMPTS, report, COUNT)
    assert report["steps"] == COUNT
    flags = ["--prompt-chunk", 7, "--speculate", 3, "--kv-blocks", 15, "--kv-block-size", 4]
    squeezed = scored(tilefuse, PROMPTS * 2, COUNT, *flags)
    assert logprobs_in(squeezed) == logprobs_in(report) * 2
    assert min(squeezed["preemptions"], squeezed["accepted_tokens"]) > 0


def test_unpaged_it_takes_each_branch_in_its_turn(tilefuse, merged):
    assert UNPAGED in merged(later=[UNMASKED, UNPAGEABLE])
    assert_scored(DECODER, PROMPTS, scored(tilefuse, PROMPTS, COUNT), COUNT)


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(UNMASKED[1], id="all of the prompt"),
        pytest.param(
            """earlier = LessOrEqual(key_places, query_places)  prefix = Less(key_places, size)
               causal = Or(earlier, prefix)""",
            id="a prefix",
        ),
    ],
)
def test_a_prompt_that_sees_later_tokens_is_not_paged(merged, mask):
    reason = merged(first=[(CAUSAL, mask)], later=[UNMASKED], tensors={"size": np.int64(2)})
    assert f"{UNPAGED}in its first step" in reason
