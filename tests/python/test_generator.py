"""Generating tokens, against a plain loop over ONNX's evaluator."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tilefuse import Generator, Plan, Progress, Session, compare, compile

from tests.command import seq2seq
from tests.command.decoders import UNPAGEABLE, Decoder
from tests.command.hybrids import Hybrid
from tests.command.poison import CAUSE, POISONED, compile_with_poison
from tests.python.common import DECODER, EXPORTS, raises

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
    added, dropped = (generator.add(prompt, max_new_tokens=5) for prompt in (PROMPTS[2], PROMPTS[0]))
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


def test_a_plan_without_a_paged_cache_generates_one_sequence_at_a_time(greedy):
    plan = compile(DECODER)
    generator = Generator(plan)
    assert (plan.generates, "paged_kv" in generator.unpaged_reason) == (False, True)
    results = generator.generate(PROMPTS, max_new_tokens=12)
    assert [result.tokens for result in results] == [greedy(prompt, 12) for prompt in PROMPTS]
    assert generator.statistics().steps == 36


def test_a_plan_that_is_no_decoder_is_refused():
    with raises("invalid_argument", "no decoder"):
        Generator(compile(EXPORTS / "bert.onnx"))


def test_a_decoder_that_cannot_be_paged_warns_and_its_plan_keeps_the_reason(build, tmp_path):
    Decoder().build(build, UNPAGEABLE)
    with pytest.warns(UserWarning, match="one sequence at a time.*largest") as caught:
        compile(tmp_path / "model.onnx", paged_kv=True).save(tmp_path / "model.plan")
    assert str(caught[0].message).count("cannot be paged") == 1
    plan = Plan.load(tmp_path / "model.plan")
    assert plan.generates and "largest" in plan.unpaged_reason
    generator = Generator(plan)
    dropped = generator.add([1, 2, 3])
    generator.step()
    generator.cancel(dropped)
    assert generator.generate([[4, 5]], max_new_tokens=8)[0].tokens == Decoder().greedy([4, 5], 8)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "model",
    [Decoder(windows=(5, 0)), Decoder(windows=(5, 9)), Hybrid(windows=(0, 5), short_length=25)],
    ids=["mixed", "windowed", "hybrid"],
)
def test_requests_that_come_and_go_get_what_they_get_alone(build, tmp_path, model, seed):
    model.build(build).compile("--paged-kv")
    plan, random = Plan.load(tmp_path / "model.plan"), np.random.default_rng(seed)
    generator = Generator(plan, threads=1, kv_blocks=16, kv_block_size=3, prompt_chunk=11, speculate=2)
    options = {"max_new_tokens": 12, "temperature": 1, "seed": 0, "allowed_tokens": [1, 2], "logprobs": 0}
    histories, prompts, logprobs, ended = [[1]], {}, {}, []
    while len(ended) < 60:
        if len(prompts) < 6:
            # Each starts as an earlier one did, and perhaps with that one's reply.
            start = histories[random.integers(len(histories))][: random.integers(34)]
            prompt = start + random.integers(1, 3, random.integers(1, 4)).tolist()
            sequence = generator.add(prompt, **options)
            prompts[sequence], logprobs[sequence] = prompt, []
        if random.random() < 0.05:
            dropped = random.choice(list(prompts))
            generator.cancel(dropped)
            del prompts[dropped]
        for progress in generator.step():
            own = logprobs[progress.sequence]
            own += progress.logprobs
            if progress.finish:
                ended.append((prompts.pop(progress.sequence), own))
                histories.append(ended[-1][0] + [one.token for one in own])
    drain(generator)
    statistics = generator.statistics()
    assert min(statistics.preemptions, statistics.cached_tokens, statistics.accepted_tokens) > 0
    assert (statistics.blocks_in_use, statistics.running, statistics.waiting) == (0, 0, 0)
    alone = Generator(plan, threads=1, max_sequences=1, prefix_cache=False)
    results = alone.generate([prompt for prompt, _ in ended], **options)
    assert [own for _, own in ended] == [result.logprobs for result in results]


@pytest.fixture(scope="module", params=["t5", "whisper"])
def encoder_decoder(request, tmp_path_factory):
    """A plan that has been saved and loaded, and the requests that were recorded for it."""
    file = tmp_path_factory.mktemp(request.param) / "model.plan"
    compile(EXPORTS / request.param / seq2seq.DECODER, paged_kv=True).save(file)
    return Plan.load(file, verify_weights=True), seq2seq.recorded(request.param)


@pytest.mark.parametrize(
    "options", [{}, {"kv_blocks": 15, "kv_block_size": 3, "speculate": 3, "prompt_chunk": 5}]
)
def test_each_request_of_a_batch_has_its_own_encoder_inputs(encoder_decoder, options):
    plan, requests = encoder_decoder
    generator = Generator(plan, **options)
    assert generator.takes_encoder_inputs
    # Two of them have the same prompt, so they would share blocks if those went by the tokens alone.
    expected = {}
    for request in requests * 2:
        inputs = {name: value.copy() for name, value in request.inputs.items()}
        expected[generator.add(request.prompt, encoder_inputs=inputs, max_new_tokens=seq2seq.COUNT)] = (
            request.tokens
        )
        for value in inputs.values():
            value[:] = 0
    assert drain(generator) == expected
    statistics = generator.statistics()
    assert statistics.preemptions > 0 if options else statistics.steps == seq2seq.COUNT
    assert (statistics.cached_tokens, statistics.blocks_in_use) == (0, 0)


def test_bad_encoder_inputs_are_refused(encoder_decoder):
    plan, (request, *_) = encoder_decoder
    generator, [(name, value)] = Generator(plan, kv_blocks=2), request.inputs.items()
    for inputs, message in [
        ({}, f"needs '{name}'"),
        ({name: value, "pixels": value}, "no input 'pixels'"),
        ({name: np.stack([value, value])}, "one item"),
        ({name: value[..., :0]}, "one item"),
        ({name: value.astype(np.int64 if value.dtype == np.float32 else np.float32)}, "one item"),
        ({name: value, "attention_mask": np.int64([1, 1, 0])}, "padding"),
        ([value], "mapping"),
    ]:
        with raises("invalid_argument", message):
            generator.add(request.prompt, encoder_inputs=inputs)
    assert generator.is_idle()
    [result] = generator.generate(
        [request.prompt], encoder_inputs={name: value[None]}, max_new_tokens=seq2seq.COUNT
    )
    assert result.tokens == request.tokens


def test_an_encoders_result_must_fit_the_pool(encoder_decoder):
    plan, requests = encoder_decoder
    with raises("invalid_argument", "more than the pool's 1 blocks"):
        Generator(plan, kv_blocks=1).add([1], encoder_inputs=requests[1].inputs)


def test_a_plan_keeps_the_files_for_text(tmp_path):
    (tmp_path / "onnx").mkdir()
    model = shutil.copy(DECODER, tmp_path / "onnx")
    files = {
        "tokenizer.json": b"{}",
        "config.json": b'{"max_position_embeddings": 77}',
        "chat_template.jinja": b"\xff\0",
    }
    for name, content in (files | {"notes.txt": b"private"}).items():
        (tmp_path / name).write_bytes(content)
    compile(model, paged_kv=True).save(tmp_path / "model.plan")
    plan = Plan.load(tmp_path / "model.plan")
    assert (plan.files, Generator(plan).context_length) == (files, 77)
    assert compile(model).files == {}


def test_compare_measures_a_paged_plan_against_its_model():
    prompt = PROMPTS[0] + PROMPTS[2]
    plans = [
        compile(DECODER, paged_kv=True, **options)
        for options in ({}, {"quantize": "int4", "rounding": "nearest"})
    ]
    exact, rounded = (
        np.array(
            [
                one.logprob
                for one in Generator(plan)
                .generate([prompt], max_new_tokens=0, prompt_logprobs=0)[0]
                .prompt_logprobs
            ]
        )
        for plan in plans
    )
    same, other = (compare(DECODER, plan, [prompt]) for plan in plans)
    assert (same.rows, same.agreement) == (len(prompt), 1)
    assert same.kl < 1e-8 < other.kl
    assert other.original_perplexity == pytest.approx(np.exp(-exact.mean()), 1e-4)
    assert other.perplexity == pytest.approx(np.exp(-rounded.mean()), 1e-4)
    with raises("invalid_argument", "a sample"):
        compare(DECODER, plans[0], [[1.5]])


def test_a_recurrent_plan_fed_by_hand(build, tmp_path):
    model = Hybrid(layers=0)
    model.build(build)
    plan = compile(tmp_path / "model.onnx", paged_kv=True)
    session = Session(plan)
    pools = {
        one.name: np.full((3, *one.shape[1:]), np.nan, np.float32) for one in plan.inputs if one.is_updated
    }

    def run(tokens, reads, writes):
        inputs = {one.name: np.zeros(len(tokens), np.int64) for one in plan.inputs}
        inputs |= {
            "input_ids": np.int64(tokens),
            "state_reads": np.int64(reads),
            "state_writes": np.int64(writes),
        }
        inputs |= {"logit_rows": np.arange(len(tokens)), "block_tables": np.int64([[0]])}
        return session.run(inputs | pools)["logits"]

    first = run([1, 2, 3, 4], [-2, -1, -1, -2], [-1, 0, 1, 2])
    np.testing.assert_allclose(first, np.vstack([model.logits([1, 2, 3]), model.logits([4])]), atol=1e-5)
    # Slot 0 has the state from before token 3, as if that had been a draft that did not stand.
    expected = [model.logits(tokens)[-1] for tokens in ([4, 5], [1, 2, 6], [1, 2, 3, 7])]
    np.testing.assert_allclose(run([5, 6, 7], [2, 0, 1], [-1] * 3), expected, atol=1e-5)
    for reads, writes in ([3], [-1]), ([-3], [-1]), ([0], [3]), ([-1], [0]):
        with raises("invalid_argument", "slot|state"):
            run([1], reads, writes)
