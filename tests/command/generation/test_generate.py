"""Greedy generation against NumPy, whatever the batch, the pool, the drafts and the ranks."""

import json
import subprocess

import numpy as np
import pytest

from tests.command.decoders import DECODERS, HALF_DECODERS, Decoder
from tests.command.launchers import HANG_SECONDS
from tests.command.paging import assert_greedy, draw_prompts, generate, prompt_flags, report_of, tokens_in

LLAMA = DECODERS["llama"]
# With weak attention it falls into loops and leaves them again, so that drafts are both right and wrong.
LOOPING = Decoder(attention_gain=0.2)
COUNT = 40
# Their new tokens cross 16, 256 and 512 keys.
PROMPTS = draw_prompts(LLAMA.vocabulary, 5, 1, 16, 240, 17, 500, 33)


@pytest.fixture
def llama(build):
    LLAMA.build(build).compile("--paged-kv")


@pytest.fixture
def looping(build):
    LOOPING.build(build).compile("--paged-kv")


@pytest.fixture(scope="module")
def expected():
    return [LLAMA.greedy(prompt, COUNT) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def loops():
    return [LOOPING.greedy(prompt, 80) for prompt in PROMPTS]


@pytest.fixture
def refusal(tilefuse):
    def refuse(*words, status=1):
        result = tilefuse("generate", "model.plan", *words, status=status, timeout=HANG_SECONDS)
        assert not result.stdout.strip()
        return result.stderr

    return refuse


def test_one_wrong_key_changes_these_tokens(expected):
    """Otherwise the tests here would pass with a broken cache."""
    prompt, tokens = PROMPTS[2], expected[2]
    _, caches = LLAMA.forward(prompt[:-1])
    caches[2][:, 7] = caches[2][:, 8]
    assert LLAMA.forward(prompt[-1:] + tokens[:-1], caches)[0].argmax(-1).tolist() != tokens


@pytest.mark.parametrize("name", DECODERS)
def test_tokens_are_those_of_numpy(tilefuse, build, name):
    decoder, prompts = DECODERS[name], [PROMPTS[0], PROMPTS[3], PROMPTS[6]]
    decoder.build(build).compile("--paged-kv")
    results = generate(tilefuse, prompts, 24)
    assert_greedy(decoder.logits, prompts, results, 24)
    assert len(np.unique(results)) > 12
    flags = ["--kv-block-size", 5, "--prompt-chunk", 37, "--speculate", 3, "--max-sequences", 2]
    assert generate(tilefuse, prompts, 24, *flags) == results


@pytest.mark.parametrize(
    "decoder", [LLAMA, DECODERS["heads of 10"], *HALF_DECODERS.values()], ids=["llama", "10", *HALF_DECODERS]
)
def test_a_float16_cache(tilefuse, build, decoder):
    decoder.build(build).compile("--paged-kv", "--kv-type", "f16")
    prompts = PROMPTS[:4]
    results = generate(tilefuse, prompts, COUNT)
    assert_greedy(decoder.logits, prompts, results, COUNT, tolerance=0.05)
    # A key is rounded in the step that makes it too, or the chunks would matter.
    flags = ["--kv-block-size", 3, "--prompt-chunk", 1, "--speculate", 3]
    assert generate(tilefuse, prompts, COUNT, *flags) == results


def test_alone(tilefuse, llama, expected):
    assert [generate(tilefuse, [prompt], COUNT)[0] for prompt in PROMPTS] == expected


def test_the_same_prompt_many_times(tilefuse, llama, expected):
    assert generate(tilefuse, PROMPTS[:2] * 50, COUNT) == expected[:2] * 50


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--kv-block-size {size}" for size in (1, 3, 16, 32, 48, 1000)),
        *(f"--prompt-chunk {size}" for size in (1, 7, 16, 239, 5000)),
        *(f"--threads {threads}" for threads in (1, 2, 5)),
        *(f"--max-sequences {sequences}" for sequences in (1, 3)),
        "--repeat 3",
        "--repeat 2 --kv-blocks 34 --speculate 2",
    ],
)
def test_no_option_changes_a_token(tilefuse, llama, expected, flags):
    assert generate(tilefuse, PROMPTS, COUNT, *flags.split()) == expected


def test_a_model_is_compiled_on_the_way(tilefuse, llama, expected):
    assert generate(tilefuse, PROMPTS, COUNT, file="model.onnx") == expected
    assert generate(tilefuse, PROMPTS, COUNT, "--no-fuse", file="model.onnx") == expected


def test_sequences_share_their_steps(tilefuse, llama):
    assert report_of(tilefuse, PROMPTS[:3], COUNT)["steps"] == COUNT
    assert report_of(tilefuse, PROMPTS[:3], COUNT, "--max-sequences", 1)["steps"] == 3 * COUNT


def test_a_long_prompt_goes_in_chunks_while_others_decode(tilefuse, llama):
    assert report_of(tilefuse, [PROMPTS[5]], 10, "--prompt-chunk", 100)["steps"] == 5 + 9
    assert report_of(tilefuse, [PROMPTS[1], PROMPTS[5]], 10, "--prompt-chunk", 100)["steps"] <= 6 + 9


@pytest.mark.parametrize(("blocks", "size"), [(540, 1), (180, 3), (34, 16), (40, 16), (12, 48), (1, 540)])
def test_sequences_take_turns_in_a_full_pool_and_reuse_its_blocks(tilefuse, llama, expected, blocks, size):
    report = report_of(tilefuse, PROMPTS * 2, COUNT, "--kv-blocks", blocks, "--kv-block-size", size)
    assert tokens_in(report) == expected * 2
    assert report["steps"] > 3 * COUNT
    assert report["cache_bytes"] <= blocks * size * len(LLAMA.pasts) * LLAMA.kv_heads * LLAMA.width * 4


def test_sequences_take_blocks_as_they_grow(tilefuse, llama, expected):
    """Each could fill the pool, but they stop early, and so all run at once."""
    stops = [f"--stop={tokens[3]}" for tokens in expected[:3]]
    report = report_of(tilefuse, PROMPTS[:3], COUNT, *stops, "--kv-blocks", 4)
    assert (report["steps"] <= 4, report["preemptions"]) == (True, 0)


@pytest.mark.parametrize("flags", [[], ["--no-prefix-cache"]])
def test_a_preempted_sequence_goes_on_where_it_was(tilefuse, llama, expected, flags):
    report = report_of(tilefuse, PROMPTS[:3], COUNT, "--kv-blocks", 4, *flags)
    assert tokens_in(report) == expected[:3]
    assert report["preemptions"] > 0


@pytest.mark.parametrize(("flags", "cached"), [([], 2 * 224), (["--no-prefix-cache"], 0)])
def test_the_whole_blocks_of_a_prefix_are_computed_once(tilefuse, llama, expected, flags, cached):
    report = report_of(tilefuse, [PROMPTS[3]] * 3, COUNT, *flags)
    assert (tokens_in(report), report["cached_tokens"]) == ([expected[3]] * 3, cached)


def test_the_same_block_after_another_prefix_is_not_reused(tilefuse, llama):
    prompts = [[first, *PROMPTS[6]] for first in (1, 2)]
    report = report_of(tilefuse, prompts, 8, "--max-sequences", 1)
    assert (tokens_in(report), report["cached_tokens"]) == ([LLAMA.greedy(one, 8) for one in prompts], 0)


@pytest.mark.parametrize(("kv_type", "element_bytes"), [("f32", 4), ("f16", 2)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_report(tilefuse, llama, kv_type, element_bytes, ranks):
    flags = ["--kv-type", kv_type, "--tensor-parallel", ranks]
    report = report_of(tilefuse, PROMPTS[:1], COUNT, *flags, file="model.onnx")
    assert [sequence["finish"] for sequence in report["sequences"]] == ["length"]
    assert (report["steps"], report["drafted_tokens"], report["accepted_tokens"]) == (COUNT, 0, 0)
    assert report["cache_bytes"] == 48 * len(LLAMA.pasts) * LLAMA.kv_heads * LLAMA.width * element_bytes
    for name in "prefill_tokens_per_second", "decode_tokens_per_second", "peak_memory_bytes":
        assert 0 < report[name] < np.inf


def test_one_new_token_needs_no_decoding(tilefuse, llama, expected):
    report = report_of(tilefuse, PROMPTS[:1], 1, "--speculate", 4)
    assert (tokens_in(report), report["steps"], report["decode_tokens_per_second"]) == (
        [expected[0][:1]],
        1,
        0,
    )


def test_blocks_take_memory_only_once_they_are_used(tilefuse, llama):
    small, large = (report_of(tilefuse, PROMPTS[:1], 8, "--kv-blocks", blocks) for blocks in (4, 2**17))
    assert large["peak_memory_bytes"] - small["peak_memory_bytes"] < 2**30 / 4  # That pool has 1 GiB.


@pytest.mark.parametrize("drafts", [1, 2, 4, 16, 100])
def test_drafts_change_no_token(tilefuse, looping, loops, drafts):
    for flags in [], ["--kv-block-size", 1, "--kv-blocks", 580], ["--kv-block-size", 3, "--prompt-chunk", 50]:
        report = report_of(tilefuse, PROMPTS, 80, "--speculate", drafts, *flags)
        assert tokens_in(report) == loops
        assert 80 < report["accepted_tokens"] < report["drafted_tokens"]


def test_each_accepted_draft_saves_a_step(tilefuse, looping, loops):
    report = report_of(tilefuse, PROMPTS[:1], 80, "--speculate", 4)
    assert tokens_in(report) == loops[:1]
    assert report["steps"] == 80 - report["accepted_tokens"] < 55
    assert report["drafted_tokens"] <= 4 * report["steps"]


def test_drafts_stop_at_the_limit(tilefuse, looping, loops):
    for count in range(36, 45):
        assert generate(tilefuse, PROMPTS[:1], count, "--speculate", 8) == [loops[0][:count]]


def until(stops, tokens):
    """The sequence as generate reports it."""
    ends = [index + 1 for index, token in enumerate(tokens) if token in stops]
    return {"tokens": tokens[: ends[0]], "finish": "stop"} if ends else {"tokens": tokens, "finish": "length"}


@pytest.mark.parametrize("flags", ["", "--speculate 3", "--kv-blocks 34", "--max-sequences 2"])
def test_sequences_leave_at_a_stop_token(tilefuse, llama, expected, flags):
    stops = [expected[0][0], expected[2][20]]
    wanted = [until(stops, tokens) for tokens in expected]
    assert len({len(sequence["tokens"]) for sequence in wanted}) > 3
    report = report_of(tilefuse, PROMPTS, COUNT, *(f"--stop={token}" for token in stops), *flags.split())
    assert report["sequences"] == wanted


def test_a_stop_token_among_accepted_drafts_ends_the_sequence_there(tilefuse, looping, loops):
    # The prompt has the loop several times, and so the stop token too, which does not count there.
    prompt, rest = PROMPTS[0] + loops[0][:42], loops[0][42:]
    for stop in rest[:6]:
        report = report_of(tilefuse, [prompt], len(rest), "--speculate", 8, "--stop", stop)
        assert report["sequences"] == [until([stop], rest)]
    assert report["accepted_tokens"] > 0


def test_a_stop_token_at_the_limit_is_a_stop(tilefuse, llama, expected):
    report = report_of(tilefuse, PROMPTS[:1], 1, "--stop", expected[0][0])
    assert report["sequences"] == [{"tokens": expected[0][:1], "finish": "stop"}]


@pytest.mark.parametrize("drafts", [0, 4])
def test_one_sequence_is_printed_on_one_line(tilefuse, looping, loops, drafts):
    flags = [*prompt_flags(PROMPTS[:1]), "--max-new-tokens", 80, "--speculate", drafts]
    assert tilefuse("generate", "model.plan", *flags).stdout == ",".join(map(str, loops[0])) + "\n"


@pytest.mark.parametrize("drafts", [0, 4])
def test_several_sequences_are_printed_in_turns(tilefuse, looping, loops, drafts):
    flags = [*prompt_flags(PROMPTS[:3]), "--max-new-tokens", 80, "--speculate", drafts]
    lines = [line.split(": ") for line in tilefuse("generate", "model.plan", *flags).stdout.splitlines()]
    assert [index for index, _ in lines[:6]] == list("012012")
    for sequence, tokens in enumerate(loops[:3]):
        assert ",".join(new for index, new in lines if index == str(sequence)) == ",".join(map(str, tokens))


def test_tokens_are_printed_as_they_come(command, tmp_path, build):
    """The first prompt's tokens arrive while the second, which would take many seconds, is being read."""
    Decoder(context=100000).build(build).compile("--paged-kv")
    flags = [*prompt_flags([[1], [1] * 60000]), "--max-new-tokens=2", "--threads=1", "--prompt-chunk=64"]
    with subprocess.Popen(
        [command, "generate", "model.plan", *flags], cwd=tmp_path, stdout=subprocess.PIPE
    ) as job:
        try:
            assert job.stdout.readline().startswith(b"0: ")
        finally:
            job.kill()
        assert b"1: " not in job.stdout.read()


@pytest.mark.parametrize("drafts", [0, 5])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotation": None, "positions": "cumsum", "offset": 2},
        {"attention": "causal", "rotation": "operator"},
        {"attention": "grouped", "rotation": "inside"},
    ],
    ids=["spelled", "learned", "operators", "grouped"],
)
def test_a_sequence_may_fill_the_models_context(tilefuse, build, refusal, options, drafts):
    decoder = Decoder(context=70, attention_gain=0.1, **options)
    decoder.build(build).compile("--paged-kv")
    expected = [decoder.greedy(PROMPTS[0], 65)]
    assert generate(tilefuse, PROMPTS[:1], 65, "--speculate", drafts) == expected
    assert generate(tilefuse, PROMPTS[:1], None, "--speculate", drafts) == expected
    message = refusal(*prompt_flags(PROMPTS[:1]), "--max-new-tokens", 66)
    assert "70" in message and "model" in message


@pytest.mark.parametrize("drafts", [0, 5])
@pytest.mark.parametrize(("blocks", "size"), [(4, 16), (64, 1), (1, 64)])
def test_a_sequence_may_fill_the_pool(tilefuse, looping, loops, refusal, blocks, size, drafts):
    flags = ["--kv-blocks", blocks, "--kv-block-size", size, "--speculate", drafts]
    assert generate(tilefuse, PROMPTS[:1], 59, *flags) == [loops[0][:59]]
    assert generate(tilefuse, PROMPTS[:3], None, *flags) == [loops[0][:59], loops[1][:63], loops[2][:48]]
    message = refusal(*prompt_flags(PROMPTS[:1]), "--max-new-tokens", 60, *flags)
    assert "64" in message and "pool" in message


def test_without_a_limit_it_gives_256_tokens_or_what_fits(tilefuse, llama):
    results = generate(tilefuse, draw_prompts(LLAMA.vocabulary, 3, 500, 599), None)
    assert [len(tokens) for tokens in results] == [256, 100, 1]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ([1, 61, 2], ["61", "vocabulary"]),
        ([-1], ["-1", "vocabulary"]),
        ([2**40], [str(2**40), "vocabulary"]),
        ([], ["empty"]),
        ([1] * 600, ["600"]),
        ([1] * 700, ["600", "700"]),
    ],
)
@pytest.mark.parametrize("others", [[], ["--prompt", "1,2"]], ids=["alone", "second"])
def test_a_bad_prompt(llama, refusal, others, prompt, words):
    message = refusal(*others, "--prompt", ",".join(map(str, prompt)))
    assert [word for word in words if word not in message] == []


def test_the_largest_limit_does_not_overflow(llama, refusal):
    assert "600" in refusal("--prompt", "1,2", "--max-new-tokens", 2**63 - 1)


def test_a_pool_too_large_to_address(llama, refusal):
    assert refusal("--prompt", "1,2", "--kv-blocks", 2**31 - 1, "--kv-block-size", 2**16)


def test_a_stop_token_outside_the_vocabulary(llama, refusal):
    assert "vocabulary" in refusal("--prompt", "1,2", "--stop", 61)


@pytest.mark.parametrize(
    "flags",
    [
        "--prompt 1,x",
        "--prompt 1,,2",
        "--prompt 1.5",
        "--prompt 99999999999999999999",
        "--max-new-tokens -1",
        "--max-new-tokens many",
        "--speculate -1",
        "--kv-blocks -1",
        "--kv-block-size 0",
        "--max-sequences 0",
        "--prompt-chunk 0",
        "--temperature -1",
        "--temperature nan",
        "--top-k -1",
        "--top-p 1.5",
        "--stop x",
        "--repeat 0",
        "--beams 2",
    ],
)
def test_a_malformed_flag(llama, refusal, flags):
    assert flags.split()[0] in refusal("--prompt", "1,2", *flags.split(), status=2)


def test_a_prompt_is_required(llama, refusal):
    assert "--prompt" in refusal(status=2)


def test_a_plan_without_a_paged_cache_says_so(tilefuse, build, expected):
    LLAMA.build(build).compile()
    result = tilefuse("generate", "model.plan", *prompt_flags(PROMPTS[:1]), "--max-new-tokens", COUNT)
    assert result.stdout == ",".join(map(str, expected[0])) + "\n"
    assert "one sequence at a time" in result.stderr and "--paged-kv" in result.stderr


def test_a_plan_that_is_no_decoder(build, refusal):
    build("y = Relu(x)", {"x": np.float32([1])}).compile()
    assert "no decoder" in refusal("--prompt", "1,2")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("where", "value"), [(60, np.nan), (0, np.nan), (7, np.inf), (slice(None), -np.inf)])
def test_logits_that_choose_no_token(build, refusal, where, value, temperature):
    bias = np.zeros(LLAMA.vocabulary, np.float32)
    bias[where] = value
    LLAMA.build(build, tensors={"bias": bias}).compile("--paged-kv")
    assert "logits" in refusal("--prompt", "1,2", "--temperature", temperature)


def test_a_float16_cache_that_overflows(tilefuse, build, refusal):
    model = LLAMA.build(build, tensors={"wv_1": LLAMA.weights["wv_1"] * 1e6})
    model.compile("--paged-kv")
    assert len(generate(tilefuse, [[1, 2]], 4)[0]) == 4
    model.compile("--paged-kv", "--kv-type", "f16")
    assert "logits" in refusal("--prompt", "1,2")


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("name", ["llama", "one kv head of 24", "partial rotation", "operators", "grouped"])
def test_sharded(tilefuse, build, name, ranks):
    decoder, prompts = DECODERS[name], PROMPTS[:3]
    decoder.build(build).compile("--paged-kv", "--tensor-parallel", ranks)
    results = generate(tilefuse, prompts, 16)
    assert_greedy(decoder.logits, prompts, results, 16)
    flags = ["--ranks", ranks, "--kv-blocks", 14, "--kv-block-size", 3, "--speculate", 3]
    assert generate(tilefuse, prompts, 16, *flags) == results


@pytest.mark.parametrize("ranks", [2, 3])
def test_one_rank_prints_for_all(build, launcher, loops, ranks):
    LOOPING.build(build).compile("--paged-kv", "--tensor-parallel", ranks)
    words = ["generate", "model.plan", "--max-new-tokens", 30, "--speculate", 3]
    report = json.loads(
        launcher(ranks, *words, *prompt_flags(PROMPTS[:3]), "--json", "--kv-blocks", 5).stdout
    )
    assert tokens_in(report) == [tokens[:30] for tokens in loops[:3]]
    assert (
        launcher(ranks, *words, *prompt_flags(PROMPTS[:1])).stdout == ",".join(map(str, loops[0][:30])) + "\n"
    )


def test_a_bad_prompt_ends_every_rank(build, launcher):
    LLAMA.build(build).compile("--paged-kv", "--tensor-parallel", 2)
    assert "vocabulary" in launcher(2, "generate", "model.plan", "--prompt", "61", status=1).stderr


def test_a_sharded_plan_needs_its_number_of_ranks(build, refusal):
    LLAMA.build(build).compile("--paged-kv", "--tensor-parallel", 2)
    assert "ranks" in refusal("--prompt", "1,2", "--ranks", 3)


def test_a_later_tokens_nan_does_not_reach_an_earlier_one(build, tilefuse):
    decoder = Decoder(attention_gain=0.2, rotation=None, windows=(0, 4))
    places = decoder.weights["places"].copy()
    places[45] = np.nan
    decoder.build(build, tensors={"places": places}).compile("--paged-kv")
    prompt = decoder.greedy([5], 20) * 2
    for drafts in 0, 8:
        words = ["generate", "model.plan", *prompt_flags([prompt]), "--json", "--speculate", drafts]
        (sequence,) = json.loads(tilefuse(*words, status=1).stdout)["sequences"]
        assert sequence == {"tokens": decoder.greedy(prompt, 6), "finish": "invalid_logits"}


def test_the_embedding_limits_the_tokens_even_through_a_cast(build, refusal):
    edit = "Gather(embedding, input_ids)", "Gather(embedding, narrow)  narrow = Cast<to = 6>(input_ids)"
    LLAMA.build(build, edit, tensors={"embedding": LLAMA.weights["embedding"][:50]}).compile("--paged-kv")
    assert "from 0 to 49" in refusal("--prompt", 50)


def test_a_table_that_gather_nd_reads_limits_the_context(build, refusal):
    edit = "Gather(places, positions)", "GatherND(places, column)  column = Unsqueeze(positions, innermost)"
    decoder = Decoder(rotation=None, context=20)
    decoder.build(build, edit, tensors={"innermost": np.int64([2])}).compile("--paged-kv")
    assert "20 positions" in refusal("--prompt", "1,2", "--max-new-tokens", 19)
