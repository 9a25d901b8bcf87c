"""What --paged-kv leaves unpaged, because a paged plan would compute something else, and what it refuses."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.command.decoders import DECODERS, Decoder, trimming
from tests.command.hybrids import Convolution, Hybrid
from tests.command.paging import UNPAGED

EXPORTS = Path(__file__).parents[1] / "exports"
LLAMA = DECODERS["llama"]
CAUSAL = "causal = LessOrEqual(key_places, query_places)"
EARLIER = "earlier_keys = LessOrEqual(key_places, query_places)"


@pytest.fixture
def refusal(tilefuse, tmp_path):
    def refuse(*flags, file="model.onnx"):
        message = tilefuse("compile", file, "-o", "model.plan", "--paged-kv", *flags, status=1).stderr
        assert not (tmp_path / "model.plan").exists()
        return message

    return refuse


@pytest.fixture
def edited(tilefuse, build):
    """The reason why a decoder is left unpaged after the edits."""

    def reason(*edits, decoder=LLAMA, **options):
        decoder.build(build, *edits, **options)
        message = tilefuse("compile", "model.onnx", "-o", "model.plan", "--paged-kv").stderr
        assert UNPAGED in message
        return message.partition(UNPAGED)[2]

    return reason


def test_an_encoder(refusal):
    assert re.search("cache|past", refusal(file=EXPORTS / "bert.onnx"))


def test_a_model_without_tokens(build, refusal):
    build("y = Relu(x)", {"x": np.float32([1])})
    assert re.search("input_ids|cache", refusal())


def test_an_unknown_input(build, refusal):
    edit = "x_0 = Identity(embedded)", "x_0 = Add(embedded, steering)"
    LLAMA.build(build, edit, tensors={"steering": np.float32(0)}, shapes={"steering": [LLAMA.hidden]})
    assert "steering" in refusal()


@pytest.mark.parametrize(
    ("mask", "size"),
    [
        pytest.param("causal = GreaterOrEqual(key_places, zero)", 0, id="every key"),
        pytest.param("causal = GreaterOrEqual(distances, size)", -1, id="one key ahead"),
        pytest.param("causal = Less(key_places, query_places)", 0, id="not its own key"),
        pytest.param("causal = GreaterOrEqual(key_places, query_places)", 0, id="later keys"),
        pytest.param("apart = Abs(distances)  causal = Less(apart, size)", 8, id="a window on both sides"),
        pytest.param(
            "own = Range(zero, count, one)  row = Unsqueeze(own, at1)  causal = LessOrEqual(key_places, row)",
            0,
            id="blind to the past's length",
        ),
        pytest.param(
            f"{EARLIER}  prefix = Less(key_places, size)  causal = Or(earlier_keys, prefix)", 3, id="a prefix"
        ),
        pytest.param(
            f"""{EARLIER}  odd = Mod(distances, two)  even = Equal(odd, zero)
                causal = And(earlier_keys, even)""",
            0,
            id="every other key",
        ),
        *(
            pytest.param(
                f"""{EARLIER}  close = Less(distances, size)  sink = Equal(key_places, zero)
                    either = Or(close, sink)  causal = And(earlier_keys, either)""",
                size,
                id=f"a window of {size} and the first key",
            )
            for size in (8, 400)
        ),
        *(
            pytest.param(
                f"""{EARLIER}  key_chunk = Div(key_places, size)  query_chunk = Div(query_places, size)
                    same = Equal(key_chunk, query_chunk)  causal = And(earlier_keys, same)""",
                size,
                id=f"chunks of {size}",
            )
            for size in (8, 512)
        ),
    ],
)
def test_a_mask_that_is_not_causal(edited, mask, size):
    assert re.search("mask|bias", edited((CAUSAL, mask), tensors={"size": np.int64(size)}))


def test_no_mask_at_all(edited):
    edit = "is_causal = 1", "is_causal = 0"
    assert re.search("mask|causal", edited(edit, decoder=DECODERS["operators"]))


@pytest.mark.parametrize(
    "reach",
    [
        pytest.param("Sub(key_places, before)", id="from the step's first token"),
        pytest.param("Sub(key_places, after)", id="from the step's last token"),
        pytest.param("Min(key_places, cap_of_step)  cap_of_step = Add(count, far)", id="in short steps"),
        pytest.param("Mul(key_places, query_places)", id="by both positions"),
        pytest.param("Add(key_places, input_ids)", id="by the tokens"),
    ],
)
def test_a_bias_that_is_not_by_key_or_by_distance(edited, reach):
    edit = "reach = Cast<to = 1>(key_places)", f"whole = {reach}  reach = Cast<to = 1>(whole)"
    assert "mask" in edited(edit, decoder=Decoder(alibi="key"), tensors={"far": np.int64(400)})


def test_sinks_that_depend_on_the_step(edited):
    edit = (
        "head_sinks_0 = Reshape(sinks,",
        "n = Cast<to = 1>(count)  moved = Add(sinks, n)  head_sinks_0 = Reshape(moved,",
    )
    assert "steps" in edited(edit, decoder=Decoder(sinks=True))


def test_layers_that_share_only_their_keys(edited):
    edit = "keys_1 = Identity(present_key_1)", "keys_1 = Identity(present_key_0)"
    assert re.search("cache|past_key_1", edited(edit, decoder=Decoder(kv_heads=4)))


@pytest.mark.parametrize("place", ["first", "last"])
@pytest.mark.parametrize(
    "edits",
    [
        pytest.param(
            [("present_state# =", "state# ="), ("change# =", "present_state# = Tanh(state#)  change# =")],
            id="before it is handed back",
        ),
        pytest.param(
            [("past_state#", "state#"), ("change# =", "state# = Tanh(past_state#)  change# =")],
            id="before it is read",
        ),
    ],
)
def test_a_recurrent_state_that_is_changed(edited, edits, place):
    edits = [[text.replace("#", f"_{place}") for text in edit] for edit in edits]
    assert f"past_state_{place}" in edited(*edits, decoder=Hybrid())


def test_a_recurrent_state_that_something_else_reads(edited):
    nodes = "total = ReduceSum<keepdims = 0>(present_state_last)  logits = Add(unbiased, total)"
    assert "past_state_last" in edited(("logits = Add(unbiased, bias)", nodes), decoder=Hybrid())


def test_positions_that_jump_twice(edited):
    nodes = """is_longer = Greater(after, longer)  more = Where(is_longer, one, zero)
               jumps = Add(jump, more)  positions = Add(counted, jumps)"""
    edit, decoder = ("positions = Add(counted, jump)", nodes), Decoder(short_length=30)
    assert "steps" in edited(edit, decoder=decoder, tensors={"longer": np.int64(90)})


def test_a_mask_that_only_discourages(edited):
    assert re.search("mask|bias", edited(tensors={"shut": np.float32(-5)}))


def test_a_window_for_each_head(edited):
    windows = {"window_0": np.int64([4, 4, 4, 9]).reshape(4, 1, 1)}
    assert re.search("mask|window", edited(decoder=Decoder(windows=(4, 0)), tensors=windows))


@pytest.mark.parametrize(
    "nodes",
    [
        """culprit, step, middle = DynamicQuantizeLinear(down_0)
           changed = DequantizeLinear(culprit, step, middle)""",
        "culprit = ReduceMean(down_0, at1)  changed = Sub(down_0, culprit)",
        "culprit = ReduceMax(down_0)  changed = Div(down_0, culprit)",
        "culprit = CumSum(down_0, one)  changed = Identity(culprit)",
        "culprit = Softmax<axis = 1>(down_0)  changed = Identity(culprit)",
        "culprit = LayerNormalization<axis = 1>(down_0, gain)  changed = Identity(culprit)",
        "culprit = Slice(down_0, at0, at1, at1)  changed = Add(down_0, culprit)",
        "culprit = Slice(down_0, back, start, at1, back)  changed = Identity(culprit)",
        "culprit = Gather<axis = 1>(down_0, back)  changed = Add(down_0, culprit)",
        """across = Transpose<perm = [0, 2, 1]>(down_0)  culprit = MatMul(across, down_0)
           changed = MatMul(down_0, culprit)""",
    ],
    ids=lambda nodes: re.search(r"culprit[^=]*= (\w+)", nodes)[1],
)
def test_a_node_that_mixes_the_tokens_of_a_step(edited, nodes):
    edit = "x_1 = Add(y_0, down_0)", f"{nodes}  x_1 = Add(y_0, changed)"
    assert "culprit" in edited(edit, tensors={"back": np.int64([-1]), "start": np.int64([-(2**62)])})


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param("amount = Cast<to = 1>(count)", id="its number of tokens"),
        pytest.param("amount = Cast<to = 1>(before)", id="the past's length"),
        pytest.param("most = ReduceMax(position_ids)  amount = Cast<to = 1>(most)", id="its last position"),
        pytest.param(
            "own = Range(zero, count, one)  row = Unsqueeze(own, at1)  amount = Cast<to = 1>(row)",
            id="a token's place in it",
        ),
    ],
)
def test_values_that_depend_on_how_a_sequence_is_cut_into_steps(edited, nodes):
    assert edited(("x_0 = Identity(embedded)", f"{nodes}  x_0 = Add(embedded, amount)"))


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(("(past_key_1, k_turned_1)", "(k_turned_1, past_key_1)"), id="new keys come first"),
        pytest.param(
            ("Unsqueeze(present_key_1, at2)", "Unsqueeze(doubled, at2)"),
            id="the past changes before it is read",
        ),
        pytest.param(
            ("Unsqueeze(present_value_1, at2)", "Unsqueeze(present_key_1, at2)"), id="keys as values"
        ),
    ],
)
def test_a_cache_that_is_used_in_another_way(edited, edit):
    doubled = "present_value_1 =", "doubled = Tanh(present_key_1)  present_value_1 ="
    assert edited(edit, doubled)


@pytest.mark.parametrize(
    ("edit", "shape"),
    [
        (("Reshape(rows_0, into_rows)", "Reshape(heads_0, shape)"), [0, -1, 64]),
        (("Transpose<perm = [0, 2, 1, 3]>(v_split_0)", "Reshape(v_0, shape)"), [0, 2, -1, 16]),
    ],
)
def test_a_reshape_that_deals_the_tokens_out_to_the_heads(edited, edit, shape):
    assert edited(edit, tensors={"shape": np.int64(shape)})


@pytest.mark.parametrize("positions", ["input", "past"])
def test_positions_that_change_once_a_sequence_is_long(edited, positions):
    nodes = """most = ReduceMax(counted)  long = Greater(most, limit)  halved = Div(counted, two)
               positions = Where(long, halved, counted)"""
    edit, decoder = ("positions = Add(counted, offset)", nodes), Decoder(positions=positions)
    assert "position" in edited(edit, decoder=decoder, tensors={"limit": np.int64(450)})


def test_a_mask_that_depends_on_the_tokens(edited):
    edit = "present = Cast<to = 9>(attention_mask)", "present = Cast<to = 9>(ids)"
    nodes = "most = ReduceMax(input_ids)  ids = Mul(attention_mask, most)  embedded ="
    assert "mask" in edited(edit, ("embedded =", nodes))


def test_a_cache_that_something_else_reads(edited):
    nodes = "culprit = ReduceSum<keepdims = 0>(past_value_0)  x_0 = Add(embedded, culprit)"
    assert re.search("culprit|past_value_0", edited(("x_0 = Identity(embedded)", nodes)))


@pytest.mark.parametrize("symbol", ["sequence_length", "past_sequence_length"])
def test_a_size_that_a_flag_fixes(refusal, symbol):
    assert "any number of" in refusal("--dim", f"{symbol}=4", file=EXPORTS / "llama.onnx")


def test_a_size_that_the_model_fixes(edited):
    assert "any number of" in edited(shapes={"input_ids": ["batch", 1], "position_ids": ["batch", 1]})


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [("--kv-type f16", 1, "paged"), ("--paged-kv --kv-type int4", 2, "int4")],
)
def test_flags(tilefuse, flags, status, words):
    result = tilefuse("compile", EXPORTS / "llama.onnx", "-o", "model.plan", *flags.split(), status=status)
    assert words in result.stderr


def test_a_position_that_differs_only_in_long_steps(edited):
    nodes = "long = Greater(count, limit)  counted = Where(long, zero, position_ids)"
    assert "long" in edited(("counted = Identity(position_ids)", nodes), tensors={"limit": np.int64(64)})


@pytest.mark.parametrize(("query", "key"), [(1, 0), (77, 13), (77, 78), (300, 300), (598, 599), (599, 1)])
@pytest.mark.parametrize("spelling", ["arithmetic", "table"])
def test_a_mask_that_departs_at_one_position(edited, spelling, query, key):
    table = np.tri(LLAMA.context, dtype=bool)
    table[query, key] ^= True
    mask = {
        "arithmetic": f"""{EARLIER}  row = Equal(query_places, query)  column = Equal(key_places, key)
            there = And(row, column)  causal = Xor(earlier_keys, there)""",
        "table": "rows = Gather(table, new_places)  causal = Gather<axis = 1>(rows, key_places)",
    }[spelling]
    tensors = {"query": np.int64(query), "key": np.int64(key), "table": table}
    message = edited((CAUSAL, mask), tensors=tensors)
    assert f"position {query} {'sees' if key > query else 'does not see'} position {key}" in message


def test_a_counterexample_is_given(edited):
    mask = f"""{EARLIER}  late = GreaterOrEqual(query_places, size)  first = Equal(before, zero)
        both = And(late, first)  causal = Or(earlier_keys, both)"""
    message = edited((CAUSAL, mask), tensors={"size": np.int64(8)})
    assert "in a step of 10 tokens after 0, position 8 sees position 9" in message


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(
            """most = Min(count, limit)  end_of = Unsqueeze(most, at0)
               culprit = Slice(down_0, at0, end_of, at1)  missing = Sub(count, most)
               rest = Unsqueeze(missing, at0)  pads = Concat<axis = 0>(at0, rest)
               changed = Pad(culprit, pads, "", at1)""",
            id="the first 64 tokens of a step",
        ),
        pytest.param(
            """odd = Min(count, two)  start = Unsqueeze(odd, at0)  stop = Add(start, at1)
               culprit = Slice(embedding, start, stop)  changed = Add(down_0, culprit)""",
            id="a row that the step's length picks",
        ),
        pytest.param(
            """column = Unsqueeze(input_ids, at2)  picks = Mod(column, two)  table = Unsqueeze(cosines, at0)
               culprit = GatherElements<axis = 2>(table, picks)  changed = Add(down_0, culprit)""",
            id="a row for each place in the step",
        ),
        pytest.param("culprit = RandomUniform<shape = [32]>()  changed = Add(down_0, culprit)", id="noise"),
    ],
)
def test_a_node_that_only_looks_as_if_it_took_each_token_alone(edited, nodes):
    edit = "x_1 = Add(y_0, down_0)", f"{nodes}  x_1 = Add(y_0, changed)"
    assert "culprit" in edited(edit, tensors={"limit": np.int64(64)})


def test_an_index_from_the_end_of_a_table_that_is_cut_to_the_sequence(edited):
    nodes = """length = Unsqueeze(after, at0)  culprit = Slice(cosines, at0, length)
        back = Sub(positions, one)  cosines_once = Gather(culprit, back)"""
    assert "culprit" in edited(("cosines_once = Gather(cosines, positions)", nodes))


@pytest.mark.parametrize(
    ("decoder", "bounds", "reason"),
    [
        pytest.param(
            Decoder(windows=(9, 9)),
            "back, end",
            "position 8 sees position 0",
            id="too short for its window",
        ),
        pytest.param(LLAMA, "back, end", "cannot be proved causal", id="with no window"),
        pytest.param(Decoder(windows=(3, 3)), "at0, front", "last positions", id="its first positions"),
    ],
)
def test_a_present_that_is_cut_short(edited, decoder, bounds, reason):
    tensors = {"back": np.int64([-7]), "front": np.int64([7])}
    assert reason in edited(*trimming(bounds), decoder=decoder, tensors=tensors)


@pytest.mark.parametrize(
    ("decoder", "one", "other"),
    [(LLAMA, "key_0", "key_1"), (Hybrid(last=Convolution()), "state_first", "state_last")],
    ids=["keys", "recurrent states"],
)
def test_presents_that_are_crossed(edited, decoder, one, other):
    edits = [
        (f"present_{one}", "crossed"),
        (f"present_{other}", f"present_{one}"),
        ("crossed", f"present_{other}"),
    ]
    assert "is not what becomes of" in edited(*edits, decoder=decoder)


def test_a_present_that_is_changed(edited):
    assert "present_key_0" in edited(
        *trimming("at0, end"), ("Slice(whole_key_0, at0, end, at2)", "Neg(whole_key_0)")
    )


def test_a_window_whose_mask_large_scores_could_outweigh(edited):
    assert "weak mask" in edited(decoder=Decoder(windows=(8, 8)), tensors={"shut": np.float32(-10000)})


def test_a_grouped_attention_that_is_told_other_lengths(edited):
    edit = "last = Cast<to = 6>(lasts)", "capped = Min(lasts, limit)  last = Cast<to = 6>(capped)"
    decoder = DECODERS["grouped with learned positions"]
    assert "mixed_0" in edited(edit, decoder=decoder, tensors={"limit": np.int64(500)})


def test_a_mask_that_lowers_the_keys_that_are_seen_almost_as_far(edited):
    assert "mask" in edited(tensors={"open": np.float32(-9980), "shut": np.float32(-10000)})
    assert "mask" in edited(tensors={"shut": np.float32(-8400)})
