"""How attention's own operators compile, and what they refuse. tests/real has their values."""

import numpy as np
import pytest

from tests.command.codes import normal

GROUPED = """y, present_k, present_v = com.microsoft.GroupQueryAttention
             <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
             (q, k, v, past_k, past_v, last, total, cos, sin)"""


@pytest.fixture
def grouped(build, random):
    """One new position, after 300."""
    tensors = {name: normal(random, (1, 1, heads * 64)) for name, heads in (("q", 4), ("k", 2), ("v", 2))}
    tensors |= {name: normal(random, (1, 2, 300, 64)) for name in ("past_k", "past_v")}
    tensors["last"] = np.int32([300])
    inputs = " ".join(tensors)
    tensors |= {"total": np.int32(301), "cos": normal(random, (400, 32)), "sin": normal(random, (400, 32))}
    return build(GROUPED, tensors, inputs, "y present_k present_v")


def test_grouped_heads_are_not_repeated_and_each_turn_is_one_step(grouped):
    report = grouped.inspect()
    assert report["arena_bytes"] < grouped.inputs["past_k"].nbytes / 10
    ops = [step["op"] for step in report["steps"]]
    assert (ops.count("Attention"), ops.count("Rotary"), ops.count("Concat")) == (1, 2, 0)
    # Only the token's cosines and sines are copied, once for each half of a head.
    assert [step["output_bytes"] for step in report["steps"] if step["op"] == "Copy"] == [64 * 4] * 2


def test_what_a_cache_holds_past_a_sequence_is_never_read(grouped):
    dirty = {name: grouped.inputs[name].copy() for name in ("past_k", "past_v")}
    for cache in dirty.values():
        cache[:, :, 5:] = np.nan
    for one, other in zip(
        grouped.run(last=np.int32([5]), **dirty), grouped.run(last=np.int32([5])), strict=True
    ):
        assert np.isfinite(one).all()
        np.testing.assert_array_equal(one, other)


def test_a_sequence_longer_than_its_cache_is_refused(grouped):
    assert "sequence 0 has 301 positions before its 1 new ones" in grouped.refusal(last=np.int32([301]))


def test_an_output_that_is_not_computed_is_refused(build, random):
    tensors = {"x": normal(random, (1, 2, 8)), "scale": normal(random, 8)}
    node = "normalized, y = com.microsoft.SkipLayerNormalization(x, x, scale)"
    assert "output 1 is not supported" in build(node, tensors).refusal()


@pytest.mark.parametrize(
    ("keys", "attribute", "words"),
    [
        (2, "scale = 1.0", "a new key and value for each query"),
        (1, "causal = 0, local_window_size = 2", "is not causal"),
        (1, "sliding_window_cache = 1", "no local window"),
        (1, "kv_cache_bit_width = 8", "k_quant_type"),
        (1, "qk_output = 3", "qk_output"),
        (1, "local_window_size = 0", "window is empty"),
    ],
)
def test_grouped_attention_refuses_what_it_would_get_wrong(build, random, keys, attribute, words):
    tensors = {"x": normal(random, (1, 1, 8)), "k": normal(random, (1, keys, 8))}
    tensors |= {"last": np.int32([0]), "total": np.int32(1)}
    node = f"""y = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1, {attribute}>
               (x, k, k, , , last, total)"""
    assert words in build(node, tensors).refusal()


def test_a_table_of_angles_has_no_columns_to_spare(build, random):
    tensors = {"x": normal(random, (1, 1, 2, 16)), "start": np.int64([0]), "table": normal(random, (9, 8))}
    node = "y = com.microsoft.RotaryEmbedding<rotary_embedding_dim = 8>(x, start, table, table)"
    assert "an angle for each pair" in build(node, tensors).refusal()
