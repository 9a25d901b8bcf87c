"""A paged plan's logits through `run`, against NumPy."""

import functools
import json

import numpy as np
import pytest

from tests.command.codes import normal
from tests.command.decoders import DECODERS, GROUPED, HALF_DECODERS, Decoder, trimming
from tests.command.model import assert_same_bits
from tests.command.paging import Step, draw_prompts

LLAMA = DECODERS["llama"]
INDICES = ["input_ids", "input_positions", "seq_lens", "slot_mapping", "table_rows"]
FLATTENED = """matrix = Reshape(gated_0, flat)  product = MatMul(matrix, wd_0)
               full = Shape(y_0)  down_0 = Reshape(product, full)"""


@pytest.fixture
def step(tilefuse, tmp_path):
    return functools.partial(Step, tilefuse, tmp_path)


@pytest.fixture
def llama(build):
    LLAMA.build(build).compile("--paged-kv")


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def continued(decoder, *lengths):
    """For pairs of a past's length and a number of new tokens: those tokens, random pasts, and the logits."""
    random = np.random.default_rng(3)
    tokens = draw_prompts(decoder.vocabulary, *(new for _, new in lengths))
    pasts = [
        {name: normal(random, (decoder.kv_heads, old, decoder.width)) for name in decoder.pasts}
        for old, _ in lengths
    ]
    logits = [decoder.forward(new, list(past.values()))[0] for new, past in zip(tokens, pasts)]
    return tokens, pasts, np.concatenate(logits)


MIXED = (0, 37), (255, 1), (256, 1), (250, 12), (1, 1), (490, 30), (599, 1)


@pytest.mark.parametrize("name", DECODERS)
def test_the_unpaged_graph_is_the_decoder_that_numpy_computes(build, name):
    decoder = DECODERS[name]
    (tokens,), (past,), expected = continued(decoder, (290, 20))
    model = decoder.build(build)
    inputs = {"input_ids": [tokens], "attention_mask": [[1] * 310], "position_ids": [range(290, 310)]}
    inputs = {name: np.int64(value) for name, value in inputs.items() if name in model.inputs}
    assert_close(model.run(**inputs, **{name: cache[None] for name, cache in past.items()})[0][0], expected)


@pytest.mark.parametrize("name", DECODERS)
def test_prompts_chunks_and_single_tokens_in_one_step(build, step, name):
    report = DECODERS[name].build(build).inspect("--paged-kv")
    ops = [one["op"] for one in report["steps"]]
    assert (ops.count("PagedAttention"), ops.count("Attention")) == (2, 0)
    tokens, pasts, expected = continued(DECODERS[name], *MIXED)
    logits = step(tokens, pasts).run()
    assert_close(logits, expected)
    assert_same_bits(step(tokens, pasts, block_size=7).run(), logits)


@pytest.mark.parametrize("kv_type", ["f32", "f16"])
@pytest.mark.parametrize("name", HALF_DECODERS)
def test_a_float16_model(build, step, name, kv_type):
    HALF_DECODERS[name].build(build).compile("--paged-kv", "--kv-type", kv_type)
    tokens, pasts, expected = continued(HALF_DECODERS[name], *MIXED)
    assert_close(step(tokens, pasts).run(), expected, 0.05)


@pytest.mark.parametrize("name", ["llama", "heads of 10", "one kv head of 24", "grouped with options"])
def test_a_float16_cache(build, step, name):
    DECODERS[name].build(build).compile("--paged-kv", "--kv-type", "f16")
    tokens, pasts, expected = continued(DECODERS[name], *MIXED)
    halves = step(tokens, pasts)
    assert halves.inputs["past_key_0"].dtype == halves.inputs["past_value_1"].dtype == np.float16
    logits = halves.run()
    assert_close(logits, expected, 0.02)
    assert_same_bits(step(tokens, pasts, block_size=3).run(), logits)


@pytest.mark.parametrize("flags", ["--no-fuse", "--tile 4x16x128", "--split-k 2"])
@pytest.mark.parametrize("name", ["llama", "operators", "grouped"])
def test_with_other_flags(build, step, name, flags):
    DECODERS[name].build(build).compile("--paged-kv", *flags.split())
    tokens, pasts, expected = continued(DECODERS[name], (0, 20), (40, 1))
    assert_close(step(tokens, pasts).run(), expected)


def declared(batch, sequence, total, past):
    shapes = {
        "input_ids": [batch, sequence],
        "position_ids": [batch, sequence],
        "attention_mask": [batch, total],
    }
    return {"shapes": shapes | {name: [batch, 2, past, 16] for name in LLAMA.pasts}}


@pytest.mark.parametrize(
    ("edits", "options"),
    [
        pytest.param([], declared(1, "sequence", "total", "past"), id="a batch of one"),
        pytest.param([], declared(None, None, None, None), id="axes without names"),
        pytest.param([], {"tensors": {"input_ids": np.int32(0), "attention_mask": np.int32(0)}}, id="int32"),
        pytest.param([], {"tensors": {"shut": np.float32(-np.inf)}}, id="masked by infinity"),
        pytest.param([], {"tensors": {"shut": np.float32(-1e4)}}, id="masked by 10000"),
        pytest.param([("Add(scores_0, mask_0)", "Where(allowed, scores_0, shut)")], {}, id="masked by Where"),
        pytest.param(
            [("down_0 = MatMul(gated_0, wd_0)", FLATTENED)],
            {"tensors": {"flat": np.int64([-1, 64])}},
            id="flat",
        ),
    ],
)
def test_other_spellings_of_the_same_decoder(build, step, edits, options):
    LLAMA.build(build, *edits, **options).compile("--paged-kv")
    tokens, pasts, expected = continued(LLAMA, (0, 20), (40, 1))
    assert_close(step(tokens, pasts).run(), expected)


@pytest.mark.parametrize("window", [2, 256, 1023, 4096, 40000])
@pytest.mark.parametrize("options", [{}, GROUPED], ids=["spelled", "grouped"])
def test_a_window_has_its_exact_size(build, step, options, window):
    decoder = Decoder(heads=1, kv_heads=1, layers=1, context=window + 50, windows=(window,), **options)
    decoder.build(build).compile("--paged-kv")
    tokens, (past,), _ = continued(decoder, (window + 20, 1))
    # Among so many, a value counts only if it is huge. These are the last one unseen and the first one seen.
    past["past_key_0"][:, 20:22] = 0
    past["past_value_0"][:, 20:22] *= 20 * window
    assert_close(step(tokens, [past]).run(), decoder.forward(tokens[0], list(past.values()))[0])


def test_the_inputs_and_the_output(tilefuse, llama):
    report = json.loads(tilefuse("inspect", "model.plan", "--json").stdout)
    inputs = {one["name"]: (one["type"], one["shape"]) for one in report["inputs"]}
    assert list(inputs) == [*INDICES, "block_tables", "logit_rows", *LLAMA.pasts]
    assert [inputs[name] for name in INDICES] == [("int64", ["tokens"])] * len(INDICES)
    assert inputs["block_tables"] == ("int64", ["sequences", "table_width"])
    assert inputs["logit_rows"] == ("int64", ["logits"])
    assert inputs["past_key_1"] == ("float32", [2, "blocks", 16, "block_size"])
    assert inputs["past_value_1"] == ("float32", [2, "blocks", "block_size", 16])
    assert report["outputs"] == [{"name": "logits", "type": "float32", "shape": ["logits", LLAMA.vocabulary]}]


def test_the_same_bits_for_any_block_size_and_threads(step, llama):
    tokens, pasts, _ = continued(LLAMA, *MIXED)
    expected = step(tokens, pasts).run("--threads", 1)
    for block_size, threads in (1, 2), (3, 1), (16, 3), (32, 2), (48, 5), (1000, 2):
        assert_same_bits(step(tokens, pasts, block_size).run("--threads", threads), expected)


def test_a_sequence_has_the_same_bits_alone(step, llama):
    tokens, pasts, _ = continued(LLAMA, *MIXED)
    alone = [step([new], [past]).run() for new, past in zip(tokens, pasts)]
    assert_same_bits(step(tokens, pasts).run(), np.concatenate(alone))


def test_a_token_has_the_same_bits_whatever_follows_it_in_its_step(step, llama):
    (tokens,), pasts, _ = continued(LLAMA, (250, 40))
    whole = step([tokens], pasts).run()
    for count in 1, 2, 7, 17:
        assert_same_bits(step([tokens[:count]], pasts).run(), whole[:count])


def test_the_tokens_of_a_step_may_come_in_any_order(step, llama, random):
    mixed = step(*continued(LLAMA, (0, 20), (30, 9), (3, 1))[:2])
    order = random.permutation(30)
    assert_same_bits(mixed.run(**{name: mixed.inputs[name][order] for name in INDICES}), mixed.run()[order])


@pytest.mark.parametrize("rows", [[19], [4, 0, 4, 22], []])
def test_logits_are_those_of_the_rows_asked_for(step, llama, rows):
    prompts = step(draw_prompts(LLAMA.vocabulary, 20, 3))
    assert_same_bits(prompts.run(logit_rows=np.array(rows, np.int64)), prompts.run()[rows])


def test_the_head_multiplies_only_those_rows(tilefuse, llama):
    def head_bytes(logits):
        sizes = {
            "tokens": 500,
            "logits": logits,
            "sequences": 1,
            "table_width": 32,
            "blocks": 32,
            "block_size": 16,
        }
        flags = [f"--dim={name}={size}" for name, size in sizes.items()]
        steps = json.loads(tilefuse("inspect", "model.plan", "--json", *flags).stdout)["steps"]
        return next(one["output_bytes"] for one in steps if "unbiased" in one["nodes"])

    assert (head_bytes(1), head_bytes(3)) == (4 * LLAMA.vocabulary, 12 * LLAMA.vocabulary)


def test_a_slot_of_minus_one_writes_nothing(step, llama):
    """The token then sees what its place in the pool held before."""
    (tokens,) = draw_prompts(LLAMA.vocabulary, 32)
    logits, caches = LLAMA.forward(tokens)
    full = step([[0]], [dict(zip(LLAMA.pasts, caches))])
    last = {"input_positions": np.int64([31]), "seq_lens": np.int64([32]), "slot_mapping": np.int64([-1])}
    assert_close(full.run(input_ids=np.int64(tokens[-1:]), **last), logits[-1:])
    assert np.isnan(full.run(slot_mapping=np.int64([-1]))).all()


def test_sequences_may_share_the_blocks_of_a_prefix(step, llama):
    (prefix, one, other) = draw_prompts(LLAMA.vocabulary, 32, 3, 5)
    past = dict(zip(LLAMA.pasts, LLAMA.forward(prefix)[1]))
    both = step([one, other], [past, {name: np.full_like(cache, np.nan) for name, cache in past.items()}])
    both.inputs["block_tables"][1, :2] = both.inputs["block_tables"][0, :2]
    assert_close(both.run(), np.concatenate([LLAMA.logits(prefix + new)[32:] for new in (one, other)]))


def test_nan_in_one_sequence_stays_there(step, llama):
    tokens, pasts, expected = continued(LLAMA, (20, 2), (20, 3))
    pasts[0]["past_value_0"][:, 7] = np.nan
    logits = step(tokens, pasts).run()
    assert np.isnan(logits[:2]).all()
    assert_close(logits[2:], expected[2:])


# Two sequences, with tables of three blocks of 16.
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input_ids", LLAMA.vocabulary),
        ("input_positions", LLAMA.context),
        ("seq_lens", 49),
        ("seq_lens", -1),
        ("seq_lens", 2**62),
        ("slot_mapping", 96),
        ("slot_mapping", -2),
        ("table_rows", 2),
        ("table_rows", -1),
        ("block_tables", 6),
        ("block_tables", -1),
        ("block_tables", 2**60),
        ("logit_rows", 23),
    ],
)
def test_an_index_out_of_range_is_an_error(step, llama, name, value):
    prompts = step(draw_prompts(LLAMA.vocabulary, 20, 3))
    prompts.inputs[name].flat[1] = value
    assert str(value) in prompts.refusal()


def test_pools_of_different_sizes_are_an_error(step, llama):
    prompts = step(draw_prompts(LLAMA.vocabulary, 20, 3))
    assert "past_value_1" in prompts.refusal(past_value_1=prompts.inputs["past_value_1"][:, :-1])


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("name", ["llama", "one kv head of 24", "operators", "grouped with options"])
def test_sharded(build, step, name, ranks):
    decoder = DECODERS[name]
    decoder.build(build).compile("--paged-kv", "--tensor-parallel", ranks)
    tokens, pasts, expected = continued(decoder, (0, 20), (300, 2))
    assert_close(step(tokens, pasts).run(), expected)


TABLE = "counted = Identity(position_ids)", "counted = Gather(table, position_ids)"
WORKED_OUT = {
    "a mask in floats": (
        "causal = LessOrEqual(key_places, query_places)",
        "k = Cast<to = 1>(key_places)  q = Cast<to = 1>(query_places)  causal = LessOrEqual(k, q)",
    ),
    "a mask from a table of distances": (
        "causal = LessOrEqual(key_places, query_places)",
        "causal = Gather(is_earlier, distances)",
    ),
    "the -10000 of old exports": ("open, shut", "open, weak"),
    "a mask that starts at the first real token": (
        "present = Cast<to = 9>(attention_mask)",
        "first = ArgMax<axis = 1>(attention_mask)  present = GreaterOrEqual(key_places, first)",
    ),
    "padding that a product spreads": (
        "unpadded = Unsqueeze(present, at12)",
        """real = Unsqueeze(attention_mask, at12)  ones = Min(query_places, zero)  column = Add(ones, one)
           spread = MatMul(column, real)  unpadded = Cast<to = 9>(spread)""",
    ),
    "positions from a table": TABLE,
    "positions from twice as much": (
        "counted = Identity(position_ids)",
        """start = Mul(before, two)  stop = Mul(after, two)  evens = Range(start, stop, two)
           halves = Div(evens, two)  counted = Unsqueeze(halves, at0)""",
    ),
}


@pytest.mark.parametrize("name", WORKED_OUT)
def test_other_spellings_of_masks_and_positions(build, step, name):
    tensors = {"table": np.arange(600), "is_earlier": np.arange(1200) < 600, "weak": np.float32(-10000)}
    LLAMA.build(build, WORKED_OUT[name], tensors=tensors).compile("--paged-kv")
    tokens, pasts, expected = continued(LLAMA, *MIXED)
    assert_close(step(tokens, pasts).run(), expected)


def test_a_window_whose_model_keeps_only_the_keys_within_it(build, step):
    decoder = Decoder(windows=(8, 5))
    decoder.build(build, *trimming("back, end"), tensors={"back": np.int64([-7])}).compile("--paged-kv")
    tokens, pasts, expected = continued(decoder, *MIXED)
    assert_close(step(tokens, pasts).run(), expected)


def test_a_table_of_positions_is_followed_where_it_departs(build, step):
    table = np.arange(600)
    table[10:590] = 0
    model = LLAMA.build(build, TABLE, tensors={"table": table})
    (tokens,) = draw_prompts(LLAMA.vocabulary, 40)
    inputs = {"input_ids": [tokens], "attention_mask": [[1] * 40], "position_ids": [range(40)]}
    pasts = dict.fromkeys(LLAMA.pasts, np.zeros((1, LLAMA.kv_heads, 0, LLAMA.width), np.float32))
    expected = model.run("--reference", **{name: np.int64(x) for name, x in inputs.items()}, **pasts)[0][0]
    assert np.abs(expected - LLAMA.logits(tokens)).max() > 0.1
    model.compile("--paged-kv")
    assert_close(step([tokens]).run(), expected)


def test_a_plan_with_mixed_windows_takes_one_table_for_all_its_layers(build, step):
    decoder = Decoder(windows=(6, 0), sinks=True, alibi="distance")
    report = decoder.build(build).inspect("--paged-kv")
    assert [one["name"] for one in report["inputs"]] == [
        *INDICES,
        "block_tables",
        "logit_rows",
        *decoder.pasts,
    ]
    tokens, pasts, expected = continued(decoder, *MIXED)
    assert_close(step(tokens, pasts).run(), expected)


@pytest.mark.parametrize("context", [40, 600])
def test_a_table_of_positions_that_is_sliced(tilefuse, build, step, context):
    nodes = "low = Unsqueeze(before, at0)  high = Unsqueeze(after, at0)  placed = Slice(places, low, high)"
    decoder = Decoder(rotation=None, positions="past", context=context)
    decoder.build(build, ("placed = Gather(places, positions)", nodes)).compile("--paged-kv")
    tokens, pasts, expected = continued(decoder, (0, 20), (context - 1, 1), (7, 9))
    assert_close(step(tokens, pasts).run(), expected)
    flags = ["--prompt", 1, "--max-new-tokens", context]
    assert f"{context} positions" in tilefuse("generate", "model.plan", *flags, status=1).stderr
