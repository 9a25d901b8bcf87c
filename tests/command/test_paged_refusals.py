"""What --paged-kv refuses, because a paged plan would compute something else."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.command.decoders import DECODERS, Decoder

EXPORTS = Path(__file__).parent / "exports"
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
def edited(build, refusal):
    """The reason why a decoder is refused after the edits. It must still compile without a paged cache."""

    def refuse(*edits, decoder=LLAMA, **options):
        decoder.build(build, *edits, **options).tilefuse("inspect", "model.onnx")
        return refusal()

    return refuse


def test_an_encoder(refusal):
    assert re.search("cache|past", refusal(file=EXPORTS / "bert.onnx"))


def test_a_model_without_tokens(build, refusal):
    build("y = Relu(x)", {"x": np.float32([1])})
    assert re.search("input_ids|cache", refusal())


def test_an_unknown_input(edited):
    edit = "x_0 = Identity(embedded)", "x_0 = Add(embedded, steering)"
    assert "steering" in edited(
        edit, tensors={"steering": np.float32(0)}, shapes={"steering": [LLAMA.hidden]}
    )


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


@pytest.mark.parametrize("slopes", [[-0.5, -0.25, -0.125, -0.0625], [0, 0, 0, -0.001]])
def test_alibi(edited, slopes):
    bias = "far = Cast<to = 1>(distances)  alibi = Mul(far, slopes)  mask_1 = Where(allowed, alibi, shut)"
    tensors = {"slopes": np.float32(slopes).reshape(4, 1, 1)}
    assert re.search("mask|bias", edited(("mask_1 = Where(allowed, open, shut)", bias), tensors=tensors))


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
    [("--kv-type f16", 1, "paged"), ("--paged-kv --kv-type int8", 2, "int8")],
)
def test_flags(tilefuse, flags, status, words):
    result = tilefuse("compile", EXPORTS / "llama.onnx", "-o", "model.plan", *flags.split(), status=status)
    assert words in result.stderr


def test_positions_that_differ_only_in_the_middle(edited):
    moved = """is_past = Greater(position_ids, low)  is_before = Less(position_ids, high)
        is_inside = And(is_past, is_before)  counted = Where(is_inside, zero, position_ids)"""
    tensors = {"low": np.int64(9), "high": np.int64(590)}
    assert "otherwise than the first" in edited(("counted = Identity(position_ids)", moved), tensors=tensors)
