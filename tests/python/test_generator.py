"""Generating tokens, against a plain loop over ONNX's evaluator."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tilefuse import Generator, Plan, Progress, Session, compile

from tests.command.poison import CAUSE, POISONED, compile_with_poison
from tests.python.common import DECODER, raises

PROMPTS = [[5, 90, 17, 200, 3, 44, 61], [250], [7, 8, 9] * 6]


def drain(generator):
    tokens = {}
    while not generator.is_idle():
        for progress in generator.step():
            tokens.setdefault(progress.sequence, []).extend(progress.tokens)
    return tokens


def test_generate_gives_each_prompts_tokens(generator, greedy):
    expected = [Progress(place, greedy(prompt, 12), "length") for place, prompt in enumerate(PROMPTS)]
    assert generator.generate(PROMPTS, max_new_tokens=12) == expected
    assert generator.generate(map(np.array, PROMPTS), max_new_tokens=np.int32(12)) == expected
    assert generator.generate([]) == []


def test_a_stop_token_is_the_last(generator, greedy):
    tokens = greedy(PROMPTS[0], 12)
    [result] = generator.generate(PROMPTS[:1], max_new_tokens=12, stop_tokens=[tokens[5]])
    assert (result.tokens, result.finish) == (tokens[: tokens.index(tokens[5]) + 1], "stop")


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.3}, {"seed": 2**64 - 1}])
def test_sampling_gives_the_commands_tokens(tilefuse, tmp_path, decoder, generator, options):
    decoder.save(tmp_path / "decoder.plan")
    options = {"max_new_tokens": 20, "temperature": 0.7, "seed": 3} | options
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    report = json.loads(tilefuse("generate", "decoder.plan", "--prompt", "5,6", "--json", *flags).stdout)
    assert generator.generate([[5, 6]], **options)[0].tokens == report["sequences"][0]["tokens"]


def test_without_a_seed_each_sequence_takes_a_fresh_one_that_repeats_it(generator):
    options = {"max_new_tokens": 20, "temperature": 5}
    results = generator.generate([[5, 6]] * 3, **options) + generator.generate([[5, 6]], seed=None, **options)
    assert len({tuple(result.tokens) for result in results}) == 4
    for result in results:
        entries = list(generator.stream([[5, 6]], seed=result.seed, **options))
        assert [token for entry in entries for token in entry.tokens] == result.tokens
        assert {entry.seed for entry in entries} == {result.seed}
    assert generator.generate([[5, 6]], max_new_tokens=1)[0].seed is None


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_request_that_fails_ends_alone(build, tmp_path, ranks):
    compile_with_poison(build, 60, "--tensor-parallel", ranks)
    generator = Generator(Plan.load(tmp_path / "model.plan"))
    first, second = (POISONED.greedy(prompt, 6) for prompt in ([1, 2], [3]))
    stream = generator.stream([[1, 2]], max_new_tokens=6)
    tokens = next(stream).tokens
    failed, good = generator.generate([[4, 60], [3]], max_new_tokens=6)
    assert (failed.tokens, failed.finish, CAUSE in failed.error) == ([], "failed", True)
    assert good == Progress(1, second, "length")
    assert tokens + [token for entry in stream for token in entry.tokens] == first
    assert generator.is_idle()


def test_pools_may_not_share_memory(decoder):
    inputs = {name: np.int64([0]) for name in [tensor.name for tensor in decoder.inputs[:7]]}
    inputs |= {"seq_lens": np.int64([1]), "block_tables": np.int64([[0]])}
    pools = {tensor.name: np.zeros((2, 1, 16, 16), np.float32) for tensor in decoder.inputs[7:]}
    session = Session(decoder)
    session.run(inputs | pools)
    with raises("invalid_argument", "written in place, but overlaps"):
        session.run(inputs | dict.fromkeys(pools, np.zeros((2, 1, 16, 16), np.float32)))


def test_options_reach_the_generator(decoder, greedy):
    def statistics(**options):
        generator = Generator(decoder, **options)
        results = generator.generate(PROMPTS, max_new_tokens=12)
        assert [result.tokens for result in results] == [greedy(prompt, 12) for prompt in PROMPTS]
        return generator.statistics()

    plain = statistics()
    assert (plain.steps, plain.prompt_tokens, plain.decoded_tokens, plain.drafted_tokens) == (12, 26, 33, 0)
    assert min(plain.prompt_seconds, plain.decode_seconds, plain.cache_bytes) > 0
    assert statistics(max_sequences=1).steps == 36
    assert statistics(prompt_chunk=2).steps > 12
    speculating = statistics(speculate=3)
    assert speculating.drafted_tokens > speculating.accepted_tokens
    small = Generator(decoder, kv_blocks=3, kv_block_size=5)
    assert (small.vocabulary_size, small.context_length) == (256, 15)


def test_sequences_join_and_leave_between_steps(generator, greedy):
    first, dropped = (generator.add(prompt, max_new_tokens=12) for prompt in PROMPTS[:2])
    assert generator.step() == [
        Progress(first, greedy(PROMPTS[0], 1), None),
        Progress(dropped, greedy(PROMPTS[1], 1), None),
    ]
    generator.cancel(dropped)
    late = generator.add(PROMPTS[2], max_new_tokens=12)
    assert drain(generator) == {first: greedy(PROMPTS[0], 12)[1:], late: greedy(PROMPTS[2], 12)}
    assert generator.step() == []


def test_streams_and_added_sequences_share_steps_and_keep_their_own_tokens(generator, greedy):
    added, dropped = (generator.add(PROMPTS[2], max_new_tokens=5) for _ in range(2))
    streams = [generator.stream([prompt], max_new_tokens=12) for prompt in PROMPTS[:2]]
    for prompt, entries in zip(PROMPTS, zip(*zip(*streams))):
        assert [token for progress in entries for token in progress.tokens] == greedy(prompt, 12)
    assert generator.statistics().steps == 13
    generator.cancel(dropped)
    assert drain(generator) == {added: greedy(PROMPTS[2], 5)}


@pytest.mark.parametrize("close", [False, True])
def test_an_abandoned_stream_cancels_only_its_own_sequences(generator, greedy, close):
    stream = generator.stream(PROMPTS, max_new_tokens=50)
    next(stream)
    added = generator.add(PROMPTS[0], max_new_tokens=12)
    if close:
        stream.close()
    else:
        del stream
    assert drain(generator) == {added: greedy(PROMPTS[0], 12)}
    assert generator.statistics().decoded_tokens == 11


def test_threads_may_share_a_generator(generator, greedy):
    def work(prompt):
        return [generator.generate([prompt], max_new_tokens=12)[0].tokens for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, PROMPTS)) == [[greedy(prompt, 12)] * 20 for prompt in PROMPTS]


def test_ctrl_c_ends_generating_and_cancels_its_sequences(decoder):
    generator = Generator(decoder, threads=1, max_sequences=1)

    def interrupt():
        while not generator.statistics().steps:
            pass
        signal.raise_signal(signal.SIGINT)

    # A background job starts with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            generator.generate([[1]] * 2000, max_new_tokens=50)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert generator.is_idle(), caught  # The traceback, which holds the stream, is still alive.
    assert generator.statistics().steps < 2000 * 50


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([256], {}, "256"),
        ([1] * 200_000, {}, "200000"),
        (7, {}, "prompt is 7, but must be a list of token numbers"),
        ("text", {}, "prompt is 'text'"),
        ([1.5], {}, r"prompt is \[1.5\]"),
        ([1.0], {}, "prompt is"),
        (np.float32([1.9, 2.9]), {}, "prompt is"),
        ([1, np.float16(2)], {}, "prompt is"),
        ([1, True], {}, "prompt is"),
        (np.array([True]), {}, "prompt is"),
        (np.int64([[1], [2]]), {}, "prompt is"),
        (np.uint64([2**64 - 1]), {}, "prompt is"),
        (np.int8([-1]), {}, "token -1"),
        (b"text", {}, "prompt is"),
        ([1], {"stop_tokens": np.float32([2.5])}, "stop_tokens is"),
        ([1], {"stop_tokens": [False]}, "stop_tokens is"),
        ([1], {"stop_tokens": [256]}, "stop token 256"),
        ([1], {"max_new_tokens": np.float32(2.5)}, "max_new_tokens is"),
        ([1], {"seed": np.float32(0.5)}, "seed is"),
        ([2**70], {}, "prompt is"),
        ([1], {"seed": -1}, "seed is -1"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"stop_tokens": 2}, "stop_tokens is 2"),
    ],
)
def test_a_refused_request_leaves_nothing_behind(generator, prompt, options, message):
    with raises("invalid_argument", message):
        generator.generate([PROMPTS[0], prompt], **options)
    assert generator.is_idle()


def test_a_misspelled_option_is_refused(generator):
    with pytest.raises(TypeError, match="no option 'max_tokens'; the options are max_new_tokens"):
        generator.add([1], max_tokens=3)


def test_a_plan_without_a_paged_cache_is_refused():
    with raises("invalid_argument", "paged"):
        Generator(compile(DECODER))
