"""Attention in windows, linear attention and FlexAttention, with symbolic sizes."""

import numpy as np
import pytest
from onnx import helper

from tests.command.codes import normal
from tests.command.model import assert_same_bits
from tests.command.operators import assert_close, assert_matches_onnx, in_opset, symbolic


def attention(q, k, v, is_seen=True, modify=lambda scores: scores):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp(modify(q.astype(float) @ k.mT / np.sqrt(q.shape[-1]))) * is_seen
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v).astype(np.float32)


def heads(random, queries=5, keys=5):
    shapes = {"q": (2, 4, queries, 8), "k": (2, 2, keys, 8), "v": (2, 2, keys, 3)}
    return {name: normal(random, shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("left", "right", "is_causal", "lengths"),
    [(1, 2, 0, None), (0, -1, 1, None), (-1, 0, 0, None), (2, 1, 0, [2, 4]), (2**63 - 1, 2**63 - 1, 0, None)],
)
def test_a_window(build, random, left, right, is_causal, lengths):
    """The last queries are beyond the keys, so some see none."""
    tensors = heads(random, 7, 4)
    ends = np.reshape(lengths or [4], (-1, 1, 1, 1))
    ahead = np.arange(4) - np.arange(7)[:, None] - (ends - 7 if lengths else 0)
    is_seen = (np.arange(4) < ends) & ((left < 0) | (-ahead <= left)) & ((right < 0) | (ahead <= right))
    node = f"""y = Attention<left_window_size = {left}, right_window_size = {right}, is_causal = {is_causal}>
               (q, k, v{", , , , n" if lengths else ""})"""
    model = build(node, tensors | {"n": ends.ravel()}, "q k v", shapes=symbolic(tensors, "q k v"))
    assert_close(model.run(), attention(**tensors, is_seen=is_seen & ((ahead <= 0) | (not is_causal))))


def flexible(build, attributes, tensors, shapes=None):
    model = build(f"y = ai.onnx.preview.FlexAttention{attributes}(q, k, v)", tensors, "q k v", shapes=shapes)
    model.proto.opset_import.append(helper.make_opsetid("ai.onnx.preview", 1))
    return in_opset(model, 26)


def test_flex_attention_without_graphs_is_one_step(build, random):
    assert [step["op"] for step in flexible(build, "", heads(random)).inspect()["steps"]] == ["Attention"]


def test_its_graphs_may_read_values_around_them(build, random):
    tensors, bias = heads(random), normal(random, (4, 1, 5))
    graphs = """<score_mod = scores (s) => (t) { t = Add(s, bias) },
                 prob_mod = weights (p) => (r) { r = Add(p, p) }>"""
    model = flexible(build, graphs, tensors | {"bias": bias}, symbolic(tensors, "q k v"))
    assert_close(model.run(), 2 * attention(**tensors, modify=lambda scores: scores + bias))
    shrinking = "<score_mod = scores (s) => (t) { t = ReduceMax(s) }>"
    assert "result of score_mod" in flexible(build, shrinking, tensors).refusal()


def linear(build, random, rule, tokens=6, decays=2, rates=2, **changes):
    """Its values take two strips of the kernel, of which the second is not full."""
    widths = {"q": 4 * 5, "k": 2 * 5, "v": 2 * 37, "decay": decays, "beta": rates}
    tensors = {name: normal(random, (3, tokens, width)) / 2 for name, width in widths.items()}
    tensors |= {"past": normal(random, (3, 2, 5, 37)), "decay": -np.abs(tensors["decay"])}
    inputs = ["q", "k", "v", "past", "decay" * ("gated" in rule), "beta" * ("delta" in rule)]
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": f'"{rule}"'} | changes
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    node = f"y, state = LinearAttention<{listed}>({', '.join(name or chr(34) * 2 for name in inputs)})"
    names = " ".join(inputs)
    return in_opset(build(node, tensors, names, "y state", symbolic(tensors, names)), 27)


@pytest.mark.parametrize(
    ("rule", "decays", "rates"), [("linear", 2, 2), ("gated", 10, 2), ("delta", 2, 1), ("gated_delta", 2, 2)]
)
def test_linear_attention(build, random, rule, decays, rates):
    model = linear(build, random, rule, decays=decays, rates=rates)
    assert_matches_onnx(model)
    assert_close(model.run("--reference"), model.run())


def test_a_state_carries_a_sequence_from_run_to_run(build, random):
    model = linear(build, random, "gated_delta")
    y, state = model.run("--threads", 3)
    past, pieces = model.inputs["past"], []
    for tokens in slice(0, 1), slice(1, 1), slice(1, 6):
        piece, past = model.run(**{name: x[:, tokens] for name, x in model.inputs.items()} | {"past": past})
        pieces.append(piece)
    assert_same_bits([np.concatenate(pieces, 1), past], [y, state])


def test_ranks_share_the_products_around_it(build, random):
    tensors = {"x": normal(random, (2, 5, 64)), "w": normal(random, (64, 64)) / 8}
    nodes = """p = MatMul(x, w)
               a, unused = LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "linear">(p, p, x)
               y = MatMul(a, w)"""
    model = in_opset(build(nodes, tensors), 27)
    assert_matches_onnx(model, 1e-4)
    assert_close(model.run("--tensor-parallel", 2), model.run(), 1e-4)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"q_num_heads": 5}, "no multiple"),
        ({"q_num_heads": 6}, "do not divide"),
        ({"kv_num_heads": 0}, "out of range"),
        ({"update_rule": '"gated"'}, "a beta with just the delta rules"),
        ({"decays": 4}, "broadcast"),
    ],
)
def test_linear_attention_refuses(build, random, changes, complaint):
    assert complaint in linear(build, random, "gated_delta", **changes).refusal()


@pytest.mark.parametrize("length", [0, 2, 9])
def test_a_causal_convolution(build, random, length):
    shapes = {"x": (2, 5, length), "w": (5, 1, 4), "b": (5,), "past": (2, 5, 3)}
    tensors = {name: normal(random, shape) for name, shape in shapes.items()}
    node = 'y, state = CausalConvWithState<activation = "silu">(x, w, b, past)'
    model = in_opset(build(node, tensors, "x past", "y state", symbolic(tensors, "x past")), 27)
    x, w, b, past = tensors.values()
    whole = np.concatenate([past, x], 2)
    z = sum(whole[..., tap : tap + length] * w[..., tap] for tap in range(4)) + b[:, None]
    assert_close(model.run(), [z / (1 + np.exp(-z)), whole[..., length:]])
