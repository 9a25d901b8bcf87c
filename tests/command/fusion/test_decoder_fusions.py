"""Rotations, shared KV heads and tied embeddings without a paged cache, and their near misses."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from tests.command.codes import normal
from tests.command.decoders import DECODERS, replaced
from tests.command.model import assert_same_bits
from tests.command.sharding import assert_matches, reference, weight
from tests.evaluator import evaluator_of

EXPORTS = Path(__file__).parents[1] / "exports"


def ops_of(report):
    return [step["op"] for step in report["steps"]]


def checked(model):
    """Compares the model with ONNX's evaluator, and gives the ops of its steps."""
    report = model.inspect()
    assert_matches(model.run_plan(), reference(model))
    return ops_of(report)


def integers(**values):
    return {name: np.array(value, np.int64) for name, value in values.items()}


@pytest.mark.parametrize("name", ["llama", "llama_nbits"])
def test_an_exported_llama_has_two_rotations_a_layer_and_no_copies(tilefuse, name):
    ops = ops_of(json.loads(tilefuse("inspect", EXPORTS / f"{name}.onnx", "--json").stdout))
    assert (ops.count("Rotary"), ops.count("Attention"), ops.count("Copy")) == (4, 2, 0)


@pytest.mark.parametrize("name", [name for name, decoder in DECODERS.items() if decoder.rotation])
def test_each_spelling_has_two_rotations_a_layer(build, name):
    assert ops_of(DECODERS[name].build(build).inspect()).count("Rotary") == 4


ROTATION = """low = Slice(x, start, half, last)  high = Slice(x, half, end, last)  minus = Neg(high)
              swapped = Concat<axis = -1>(minus, low)
              a = Mul(x, cos)  b = Mul(swapped, sin)  y = Add(a, b)"""


@pytest.fixture
def rotation(build, random):
    """The two halves of each table differ, although a real model's are equal."""

    def make(*edits, width=8, table=(2, 1, 8), outputs="y", dtype="float32", **constants):
        tensors = {name: normal(random, (2, 3, 8, width), dtype) for name in ("x", "other")}
        tensors |= {name: normal(random, (*table, width), dtype) for name in ("cos", "sin")}
        tensors |= integers(**{"start": [0], "half": [width // 2], "end": [2**62], "last": [-1], **constants})
        return build(replaced(ROTATION, *edits), tensors, "x other cos sin", outputs)

    return make


@pytest.mark.parametrize(
    ("width", "table"), [(2, (2, 1, 8)), (10, (2, 1, 8)), (16, (8,)), (24, ()), (128, (2, 3, 8))], ids=str
)
def test_rotate_half_is_one_step(rotation, width, table):
    assert checked(rotation(width=width, table=table)) == ["Rotary"]


@pytest.mark.parametrize(
    "edits",
    [
        [
            ("Add(a, b)", "Add(b, a)"),
            ("Mul(x, cos)", "Mul(cos, x)"),
            ("Mul(swapped, sin)", "Mul(sin, swapped)"),
        ],
        [(ROTATION[: ROTATION.index("minus")], "low, high = Split<axis = -1, num_outputs = 2>(x) ")],
    ],
    ids=["commuted", "split"],
)
def test_other_spellings_of_it(rotation, edits):
    assert checked(rotation(*edits)) == ["Rotary"]


def test_it_rounds_float16_once(rotation):
    model = rotation(dtype="float16")
    x, _, cos, sin = (value.astype(np.float64) for value in model.inputs.values())
    expected = x * cos + np.concatenate([-x[..., 4:], x[..., :4]], -1) * sin
    np.testing.assert_allclose(model.run(), expected, rtol=5e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("edits", "options"),
    [
        pytest.param([("Neg(high)", "Identity(high)")], {}, id="no sign"),
        pytest.param([("Neg(high)", "Abs(high)")], {}, id="another function"),
        pytest.param([("Neg(high)", "Neg(low)"), ("(minus, low)", "(high, minus)")], {}, id="the other sign"),
        pytest.param([("Neg(high)", "Neg(low)"), ("(minus, low)", "(minus, high)")], {}, id="not swapped"),
        pytest.param([("(minus, low)", "(minus, high)")], {}, id="one half twice"),
        pytest.param([("Add(a, b)", "Sub(a, b)")], {}, id="a difference"),
        pytest.param([("Mul(x, cos)", "Mul(other, cos)")], {}, id="another tensor"),
        pytest.param([("low = Slice(x", "low = Slice(other")], {}, id="half of another tensor"),
        pytest.param([("Mul(swapped, sin)", "Add(swapped, sin)")], {}, id="no product"),
        pytest.param([], {"half": [3]}, id="unequal parts"),
        pytest.param([], {"width": 7}, id="an odd width"),
        pytest.param([("axis = -1", "axis = 2")], {"last": [2]}, id="another axis"),
        pytest.param(
            [
                ("start, half, last", "start, end, last, two"),
                ("x, half, end, last", "x, one, end, last, two"),
            ],
            {"one": [1], "two": [2]},
            id="even and odd columns",
        ),
    ],
)
def test_near_misses_are_no_rotation(rotation, edits, options):
    assert "Rotary" not in checked(rotation(*edits, **options))


@pytest.mark.parametrize("outputs", ["y swapped", "y b", "y minus a"])
def test_the_parts_of_a_rotation_may_be_outputs(rotation, outputs):
    checked(rotation(outputs=outputs))


def test_tables_that_broadcast_otherwise(rotation):
    checked(rotation(table=(5, 1, 1, 1)))
    checked(
        rotation(("a = Mul(x, cos)", "column = Slice(cos, start, one, last)  a = Mul(x, column)"), one=[1])
    )


def test_a_rotation_of_integers(build, random):
    tensors = {name: random.integers(-(2**28), 2**28, (3, 8)) for name in ("x", "cos", "sin")}
    model = build(ROTATION, tensors | integers(start=[0], half=[4], end=[8], last=[-1]), "x cos sin")
    assert_same_bits(model.run(), reference(model))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("width", "rotated"), [(10, 10), (64, 64), (24, 6), (80, 32)])
@pytest.mark.parametrize("shape", [(2, 3, 5, -1), (2, 5, -1)], ids=["heads", "rows"])
def test_the_operator_is_one_rotation(build, random, shape, width, rotated, interleaved):
    tensors = {"x": normal(random, 30 * width).reshape(shape), "positions": random.integers(9, size=(2, 5))}
    tensors |= {name: normal(random, (9, rotated // 2)) for name in ("cos", "sin")}
    node = f"""y = RotaryEmbedding<interleaved = {interleaved}, rotary_embedding_dim = {rotated},
                                   num_heads = 3>(x, cos, sin, positions)"""
    assert checked(build(node, tensors, "x positions")).count("Rotary") == 1


SHARED = """k_once = Unsqueeze(k, k_axis)  k_copies = Expand(k_once, k_times)
            v_once = Unsqueeze(v, v_axis)  v_copies = Expand(v_once, v_times)
            keys = Reshape(k_copies, heads)  values = Reshape(v_copies, heads)
            columns = Transpose<perm = [0, 1, 3, 2]>(keys)  scores = MatMul(q, columns)
            masked = Add(scores, mask)  shares = Softmax(masked)  y = MatMul(shares, values)"""


@pytest.fixture
def shared(build, random):
    """Six heads of queries. By default two of keys and values, each for three neighbours."""

    def make(kv_heads=(2, 2), mask=(2, 1, 5, 7), outputs="y", **constants):
        tensors = {"q": normal(random, (2, 6, 5, 8)) / 3, "mask": normal(random, mask)}
        defaults = {"heads": [2, 6, -1, 8]}
        for name, heads in zip("kv", kv_heads):
            tensors[name] = normal(random, (2, heads, 7, 8))
            defaults |= {f"{name}_axis": [2], f"{name}_times": [6 // heads, 1, 1]}
        return build(SHARED, tensors | integers(**defaults | constants), "q k v mask", outputs)

    return make


@pytest.mark.parametrize("mask", [(2, 1, 5, 7), (2, 6, 5, 7), (6, 1, 7), (7,)], ids=str)
@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_repeated_heads_are_read_in_place(shared, kv_heads, mask):
    assert checked(shared((kv_heads, kv_heads), mask)) == ["Attention"]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(
            {"k_axis": [1], "k_times": [3, 1, 1, 1], "v_axis": [1], "v_times": [3, 1, 1, 1]}, id="in turns"
        ),
        pytest.param({"v_axis": [1], "v_times": [3, 1, 1, 1]}, id="only the values in turns"),
        pytest.param({"k_axis": [3], "k_times": [3, 1], "v_axis": [3], "v_times": [3, 1]}, id="positions"),
        pytest.param({"k_axis": [0], "k_times": [3, 1, 1, 1, 1]}, id="the batch"),
        pytest.param({"kv_heads": (2, 3)}, id="other groups for the values"),
        pytest.param({"kv_heads": (6, 2)}, id="only the values"),
        pytest.param({"kv_heads": (2, 6)}, id="only the keys"),
        pytest.param({"outputs": "y keys"}, id="the copies are an output"),
    ],
)
def test_heads_that_are_repeated_in_other_ways(shared, options):
    checked(shared(**options))


TIED = "rows = Gather(table, ids)  x = Tanh(rows)  head = Transpose(table)  y = MatMul(x, head)"
SEPARATE = "head = Transpose(table)", ""


@pytest.fixture
def table(random):
    return weight(random, 72, 1000).T.copy()


@pytest.fixture
def tied(build, table):
    def make(*edits, outputs="y rows", **tensors):
        tensors = {"table": table, "ids": np.int64([[0, 999, 17], [-1, -1000, 992]]), **tensors}
        return build(replaced(TIED, *edits), tensors, "ids", outputs)

    return make


@pytest.mark.parametrize("spelling", ["Transpose", "Gemm", "a transposed copy", "int32"])
def test_a_tied_embedding_is_stored_once(tied, table, spelling):
    if spelling == "Gemm":
        model = tied(SEPARATE, ("MatMul(x, head)", "Gemm<transB = 1>(x, table)"), ids=np.int64([5, -2]))
    elif spelling == "a transposed copy":
        model = tied(SEPARATE, head=table.T.copy())
    else:
        model = tied(ids=np.int32([7, -999])) if spelling == "int32" else tied()
    assert "Lookup" in checked(model)
    assert model.inspect()["weight_bytes"] < 1.1 * table.nbytes
    assert_same_bits(model.run_plan()[1], table[model.inputs["ids"]])


def test_a_tied_embedding_in_float16(tied, table):
    model = tied(table=table.astype(np.float16))
    assert model.inspect()["weight_bytes"] < 0.55 * table.nbytes
    assert_same_bits(model.run_plan()[1], table.astype(np.float16)[model.inputs["ids"]])


@pytest.mark.parametrize("index", [1000, -1001, 1007])
def test_an_index_outside_a_tied_embedding(tied, index):
    assert str(index) in tied(ids=np.int64([0, index])).refusal()


@pytest.mark.parametrize("where", [(0, 0), (35, 17), (71, 999)])
def test_a_head_that_differs_in_one_element_is_not_tied(tied, table, where):
    head = table.T.copy()
    head[where] += 1
    assert "Lookup" not in checked(tied(SEPARATE, head=head))


def test_a_head_with_the_same_bytes_in_another_shape_is_not_tied(tied, table):
    assert "Lookup" not in checked(tied(SEPARATE, head=table.reshape(72, 1000)))


def test_a_square_table_is_not_mistaken_for_its_transpose(tied, table):
    options = {"table": table[:72], "ids": np.int64([3, 71])}
    checked(tied(SEPARATE, ("(x, head)", "(x, table)"), **options))
    checked(
        tied(
            ("rows = Gather", "columns = Gather<axis = 1>"),
            ("x =", "rows = Transpose(columns)  x ="),
            **options,
        )
    )


def test_a_scale_on_the_head_leaves_the_embedding_alone(tied):
    checked(tied(("y = MatMul(x, head)", "p = MatMul(x, head)  y = Mul(p, scale)"), scale=np.float32(0.3)))


@pytest.mark.parametrize("flags", ["--tensor-parallel 3", "--no-fuse", "--split-k 2", "--tile 4x48x128"])
def test_a_tied_embedding_with_other_flags(tied, flags):
    model = tied()
    assert_matches(model.run(*flags.split()), reference(model))


def test_a_paged_plan_stores_it_once_too(build):
    decoder = dataclasses.replace(DECODERS["llama"], vocabulary=4000, context=10, tied=True)
    report = decoder.build(build).inspect("--paged-kv")
    assert "Lookup" in ops_of(report)
    assert report["weight_bytes"] < 1.5 * decoder.weights["embedding"].nbytes


@pytest.mark.parametrize("other_batch", [2, 6])
def test_heads_that_are_folded_into_the_batch_are_still_attention(build, random, other_batch):
    """As in BART, whisper and CLIP. It is not if the keys were folded from another shape."""
    shapes = {
        "q": (2, 3, 5, 8),
        "k": (other_batch, 6 // other_batch, 7, 8),
        "v": (2, 3, 7, 8),
        "mask": (2, 1, 5, 7),
    }
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    targets = {"fold": [6, -1, 8], "by_head": [2, 3, 5, 7], "flat": [6, 5, 7], "unfold": [2, 3, 5, 8]}
    nodes = """fq = Reshape(q, fold)  fk = Reshape(k, fold)  fv = Reshape(v, fold)
        kt = Transpose<perm = [0, 2, 1]>(fk)  s = MatMul(fq, kt)  h = Reshape(s, by_head)  m = Add(h, mask)
        f = Reshape(m, flat)  p = Softmax(f)  o = MatMul(p, fv)  y = Reshape(o, unfold)"""
    model = build(nodes, tensors | {name: np.int64(shape) for name, shape in targets.items()}, "q k v mask")
    assert ([step["op"] for step in model.inspect()["steps"]] == ["Attention"]) == (other_batch == 2)
    [expected] = evaluator_of(model.proto).run(None, model.inputs)
    np.testing.assert_allclose(model.run_plan(), expected, atol=1e-5)
