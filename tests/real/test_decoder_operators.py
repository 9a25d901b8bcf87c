"""The operators of onnxruntime-genai's graphs, against the runtime that defines them."""

import numpy as np
import pytest

from tests.command.codes import normal
from tests.real.peer import open_peer

HEADS, WIDTH = 6, 32


def assert_agrees(model, select=lambda outputs: outputs):
    expected = open_peer(model.proto.SerializeToString()).run(None, model.inputs)
    for flags in [], ["--no-fuse"], ["--reference"]:
        actual = model.run(*flags)
        actual = actual if isinstance(actual, list) else [actual]
        for one, other in zip(select(actual), select(expected), strict=True):
            np.testing.assert_allclose(one, other, rtol=0, atol=1e-5, strict=True)


def tables(random, pairs):
    angles = random.uniform(0, 7, (40, pairs)).astype(np.float32)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def grouped(build, random, lengths, added, held, total, attributes="", kv_heads=2, pairs=0, packed=False):
    batch = len(lengths)
    tensors = {
        name: normal(random, (batch, added, heads * WIDTH))
        for name, heads in (
            {"q": HEADS + 2 * kv_heads} if packed else {"q": HEADS, "k": kv_heads, "v": kv_heads}
        ).items()
    }
    tensors |= {name: normal(random, (batch, kv_heads, held, WIDTH)) for name in ("past_k", "past_v")}
    tensors["last"] = np.int32(lengths) - 1
    inputs = " ".join(tensors)
    tensors |= {"total": np.int32(total), **(tables(random, pairs) if pairs else {})}
    node = f"""y, present_k, present_v = com.microsoft.GroupQueryAttention
               <num_heads = {HEADS}, kv_num_heads = {kv_heads}, do_rotary = {int(pairs > 0)} {attributes}>
               (q, {"," if packed else "k, v"}, past_k, past_v, last, total{", cos, sin" * (pairs > 0)})"""
    return build(node, tensors, inputs, "y present_k present_v")


def used_positions(lengths, rows=None):
    """What lies past a sequence's length is unspecified."""

    def select(outputs):
        y, *caches = outputs
        own_rows = [y[i, : length if rows is None else rows] for i, length in enumerate(lengths)]
        return own_rows + [cache[i, :, :length] for cache in caches for i, length in enumerate(lengths)]

    return select


@pytest.mark.parametrize(
    ("lengths", "added", "held", "total"),
    [([7], 7, 0, 7), ([8], 1, 7, 8), ([12], 5, 7, 12), ([9, 3, 1], 1, 8, 9), ([5, 2], 1, 20, 5)],
    ids=["prompt", "decode", "later prompt", "ragged batch", "cache with room to spare"],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_heads": 1, "pairs": 16, "packed": True},
        {"kv_heads": 6, "pairs": 8, "attributes": ", rotary_interleaved = 1, scale = 0.3"},
        {"pairs": 8, "attributes": ", local_window_size = 3, softcap = 1.5"},
    ],
    ids=["bare", "packed", "interleaved", "windowed"],
)
def test_group_query_attention(build, random, lengths, added, held, total, options):
    assert_agrees(
        grouped(build, random, lengths, added, held, total, **options), used_positions(lengths, added)
    )


def test_prompts_with_padding_after_them(build, random):
    assert_agrees(grouped(build, random, [6, 2], 6, 0, 6, pairs=16), used_positions([6, 2]))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 3, HEADS * WIDTH), [[4, 9, 0], [1, 1, 39]], 16, ""),
        ((2, 3, HEADS * WIDTH), [5], 4, f", rotary_embedding_dim = 8, num_heads = {HEADS}"),
        ((1, HEADS, 3, WIDTH), [[4, 9, 0]], 16, ""),
    ],
    ids=["positions", "offset and part of a head", "by head"],
)
def test_rotary_embedding(build, random, shape, positions, pairs, attributes, interleaved):
    tensors = {"x": normal(random, shape), "positions": np.int64(positions), **tables(random, pairs)}
    node = (
        f"y = com.microsoft.RotaryEmbedding<interleaved = {interleaved} {attributes}>(x, positions, cos, sin)"
    )
    assert_agrees(build(node, tensors, "x positions"))


@pytest.mark.parametrize(
    "node",
    [
        "y, , , sum = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, skip, scale, shift, bias)",
        "y, , , sum = com.microsoft.SkipLayerNormalization(x, skip, scale)",
        "y, , , sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, skip, scale, bias)",
        "sum = Add(x, skip) y = SimplifiedLayerNormalization<epsilon = 0.1, axis = -1>(sum, scale)",
    ],
)
def test_norms(build, random, node):
    tensors = {name: normal(random, (2, 3, 40)) for name in ("x", "skip")}
    tensors |= {name: normal(random, 40) for name in ("scale", "shift", "bias")}
    assert_agrees(build(node, tensors, "x skip", "y sum"))


def test_the_sum_of_a_half_precision_skip_norm_does_not_overflow(build):
    tensors = {"x": np.float16([[[40000, -40000] * 4]]), "scale": np.ones(8, np.float16)}
    assert_agrees(build("y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, scale)", tensors))


@pytest.mark.parametrize(
    ("causal", "rest"),
    [(1, ", , , lengths"), (0, ", , , lengths"), (0, "mask"), (1, "mask")],
    ids=["causal with lengths", "lengths", "mask", "causal with mask"],
)
@pytest.mark.parametrize("queries", [1, 3])
def test_attention_where_sequences_are_short_or_empty(build, random, queries, causal, rest):
    tensors = {name: normal(random, (3, 2, 5, 8)) for name in "kv"} | {
        "q": normal(random, (3, 4, queries, 8))
    }
    tensors |= {"lengths": np.int64([4, 5, 0]), "mask": random.random((3, 1, queries, 5)) < 0.6}
    tensors["mask"][1, 0, 0] = False
    model = build(f"y = Attention<is_causal = {causal}>(q, k, v, {rest})", tensors, "q k v")
    assert_agrees(model)


def test_attributes_may_be_spelled_out_with_their_defaults(build, random):
    defaults = ', smooth_softmax = -1, qk_output = 0, k_quant_type = "NONE", local_window_size = -1'
    assert_agrees(grouped(build, random, [4], 1, 3, 4, defaults))
