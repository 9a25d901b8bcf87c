"""Operators of com.microsoft against NumPy, above all those that ONNX Runtime runs only on a GPU.

tests/real compares the rest with ONNX Runtime.
"""

import math

import numpy as np
import pytest

from tests.command.codes import codes, normal, pack, scales
from tests.command.operators import assert_close


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def fast_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def silu(x):
    return x / (1 + np.exp(-x))


def attend(q, k, v, heads, bias=0, sinks=None):
    width = q.shape[-1] // heads
    q, k, v = (x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(heads // x.shape[1], 1) for x in (k, v))
    powers = np.exp(q @ k.swapaxes(2, 3) / math.sqrt(width) + bias)
    totals = powers.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (powers / totals @ v).swapaxes(1, 2).reshape(len(q), -1, heads * width)


def normals(random, **shapes):
    return {name: normal(random, shape) for name, shape in shapes.items()}


def check(model, expected):
    assert_close(model.run(), np.float32(expected))


def ops(model):
    return [step["op"] for step in model.inspect()["steps"]]


def test_attention_is_one_product_and_one_attention(build, random):
    tensors = normals(random, x=(2, 5, 8), w=(8, 24), b=24) | {"lengths": np.int32([5, 3])}
    tensors["w"] /= 3
    model = build("y = com.microsoft.Attention<num_heads = 2>(x, w, b, lengths)", tensors)
    padding = np.where(np.arange(5) < tensors["lengths"][:, None, None, None], 0, -np.inf)
    check(model, attend(*np.split(tensors["x"] @ tensors["w"] + tensors["b"], 3, -1), 2, padding))
    assert ops(model) == ["MatMul", "Attention"]


@pytest.mark.parametrize("operands", ["q, k, v", "qkv, , ", "q, kv, "])
def test_multi_head_attention_with_a_bias(build, random, operands):
    q, k, v = packed = normal(random, (3, 2, 5, 16))
    packed = packed.reshape(3, 2, 5, 2, 8).transpose(1, 2, 3, 0, 4)
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "qkv": packed,
        "kv": packed[..., 1:, :],
        "bias": normal(random, (2, 2, 5, 5)),
    }
    node = f"y = com.microsoft.MultiHeadAttention<num_heads = 2>({operands}, , , bias)"
    model = build(node, tensors, operands.replace(",", "") + " bias", shapes={"bias": ["batch", 2, "n", "n"]})
    check(model, attend(q, k, v, 2, tensors["bias"]))


@pytest.mark.parametrize("has_sinks", [False, True])
def test_grouped_attention_with_a_bias_for_left_padding(build, random, has_sinks):
    tensors = normals(random, q=(2, 4, 32), k=(2, 4, 16), v=(2, 4, 16), sinks=4)
    tensors |= {"last": np.int32([3, 3]), "total": np.int32(4), "bias": np.zeros((2, 1, 4, 4), np.float32)}
    tensors["bias"][1, 0, 1:, 0] = -1e9
    node = f"""y = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
               (q, k, v, , , last, total, , , , bias{", sinks" * has_sinks})"""
    model = build(node, tensors, "q k v last total bias", shapes={"bias": ["batch", 1, "n", "n"]})
    bias = tensors["bias"] + np.triu(np.full((4, 4), -np.inf), 1)
    check(model, attend(*map(tensors.get, "qkv"), 4, bias, tensors["sinks"] if has_sinks else None))
    assert ops(model).count("Attention") == 1


def test_a_sliding_cache_gives_what_the_whole_sequence_would(build, random):
    window, (q, k, v) = 3, normal(random, (3, 1, 9, 8))
    distances = np.subtract.outer(np.arange(9), np.arange(9))
    expected = attend(q, k, v, 1, np.where((distances >= 0) & (distances < window), 0, -np.inf))
    node = f"""y, present_k, present_v = com.microsoft.GroupQueryAttention
        <num_heads = 1, kv_num_heads = 1, local_window_size = {window}, sliding_window_cache = 1>
        (q, k, v, past_k, past_v, last, total)"""
    past_k = past_v = np.zeros((1, 1, 4, 8), np.float32)
    for first, end in (0, 6), (6, 7), (7, 9):
        tensors = {"q": q[:, first:end], "k": k[:, first:end], "v": v[:, first:end], "past_k": past_k}
        tensors |= {"past_v": past_v, "last": np.int32([end - 1]), "total": np.int32(end)}
        y, past_k, past_v = build(node, tensors, " ".join(tensors), "y present_k present_v").run()
        assert_close(y, np.float32(expected[:, first:end]))


def test_embeddings(build, random):
    tensors = normals(random, words=(9, 8), places=(6, 8), gamma=8, beta=8)
    tensors |= {"x": np.int32([[8, 0, 3], [1, 1, 2]]), "mask": np.int32([[1, 1, 1], [1, 1, 0]])}
    node = "y, lengths = com.microsoft.EmbedLayerNormalization(x, , words, places, , gamma, beta, mask)"
    rows = tensors["words"][tensors["x"]] + tensors["places"][:3]
    y = (rows - rows.mean(-1, keepdims=True)) / rows.std(-1, keepdims=True) * tensors["gamma"] + tensors[
        "beta"
    ]
    assert_close(build(node, tensors, "x mask", "y lengths").run(), [y, np.int32([3, 2])])


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_relative_position_bias(build, random, is_bidirectional):
    def bucket(offset):
        count = 16 if is_bidirectional else 32
        distance, exact = abs(offset) if is_bidirectional else max(-offset, 0), count // 2
        # The edges of the later buckets are exact * (128 / exact) ** (i / exact), compared here in integers.
        later = sum(distance**exact >= exact ** (exact - i) * 128**i for i in range(1, exact))
        return min(distance, exact) + later + count * (is_bidirectional and offset > 0)

    table = normal(random, (2, 32))
    tensors = {"table": table.reshape(32, 2), "x": np.int64([150]), "keys": np.int64(140)}
    node = f"""y = com.microsoft.RelativePositionBias
               <max_distance = 128, is_bidirectional = {is_bidirectional}>(table, x, keys)"""
    buckets = np.array([bucket(offset) for offset in range(-150, 140)])
    check(build(node, tensors), table[None, :, buckets[np.arange(140) - np.arange(150)[:, None] + 150]])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("BiasAdd(x, b, x)", lambda x, b, w: x + b + x),
        ("BiasSplitGelu(x, b)", lambda x, b, w: (x + b)[..., :3] * gelu((x + b)[..., 3:])),
        ("GemmFastGelu(x, w, b)", lambda x, b, w: fast_gelu(x @ w + b)),
        ('FusedGemm<activation = "LeakyRelu", activation_alpha = 0.5>(w, w, b)',
         lambda x, b, w: np.maximum(w @ w + b, (w @ w + b) / 2)),
    ],
)  # fmt: skip
def test_small_fused_operators(build, random, node, expected):
    tensors = normals(random, x=(2, 3, 6), b=6, w=(6, 6))
    check(build(f"y = com.microsoft.{node}", tensors, "x w"), expected(**tensors))


@pytest.mark.parametrize(
    "node",
    [
        "y = com.microsoft.NhwcConv<strides = [1, 2]>(x, w, b)",
        """first = Transpose<perm = [0, 3, 1, 2]>(x)  weight = Transpose<perm = [0, 3, 1, 2]>(w)
           c = com.microsoft.FusedConv
               <strides = [1, 2], activation = "Clip", activation_params = [-99.0, 99.0]>(first, weight, b)
           y = Transpose<perm = [0, 2, 3, 1]>(c)""",
    ],
)
def test_convolutions(build, random, node):
    tensors = normals(random, x=(2, 4, 7, 3), w=(5, 2, 3, 3), b=5)
    windows = np.lib.stride_tricks.sliding_window_view(tensors["x"], (2, 3), (1, 2))[:, :, ::2]
    model = build(node, tensors)
    check(model, np.einsum("nhwcij,mijc->nhwm", windows, tensors["w"]) + tensors["b"])
    assert ops(model).count("Conv") == 1


@pytest.mark.parametrize(
    ("node", "added"),
    [
        ("y = com.microsoft.GroupNorm<groups = 2, activation = 1>(x, gamma, beta)", ""),
        ("""first = Transpose<perm = [0, 3, 1, 2]>(x)
            n = com.microsoft.GroupNorm<groups = 2, activation = 1, channels_last = 0>(first, gamma, beta)
            y = Transpose<perm = [0, 2, 3, 1]>(n)""", ""),
        ("y = com.microsoft.SkipGroupNorm<groups = 2, activation = 1>(x, gamma, beta, whole)", "whole"),
        ("y = com.microsoft.SkipGroupNorm<groups = 2, activation = 1>(x, gamma, beta, row, beta)",
         "row beta"),
    ],
)  # fmt: skip
def test_group_norms(build, random, node, added):
    tensors = normals(random, x=(2, 3, 4, 6), whole=(2, 3, 4, 6), row=(2, 6), gamma=6, beta=6)
    terms = tensors | {"row": tensors["row"][:, None, None]}
    groups = sum(map(terms.get, added.split()), tensors["x"]).reshape(2, 12, 2, 3)
    groups = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    check(build(node, tensors), silu(groups.reshape(2, 3, 4, 6) * tensors["gamma"] + tensors["beta"]))


def test_a_chain_of_qlinear_operators(build, random):
    nodes = """a = com.microsoft.QuantizeLinear(x, s1, z1)
        sum = com.microsoft.QLinearAdd(a, s1, z1, b, s2, z2, s3, z1)
        mean = com.microsoft.QLinearGlobalAveragePool<channels_last = 0>(sum, s3, z1, s2, z2)
        y = com.microsoft.DequantizeLinear(mean, s2, z2)"""
    tensors = {"x": normal(random, (2, 3, 5, 5)), "b": codes(random, (3, 5, 5), "uint8")}
    tensors |= {"z1": np.uint8(120), "z2": np.uint8(131)}
    tensors |= dict(zip(("s1", "s2", "s3"), np.float32([0.0513, 0.0217, 0.0731])))

    def rounded(x, scale, zero):
        return (np.clip(np.round(x / tensors[scale]) + zero, 0, 255) - zero) * tensors[scale]

    total = rounded(rounded(tensors["x"], "s1", 120) + (tensors["b"] - 131.0) * tensors["s2"], "s3", 120)
    check(build(nodes, tensors), rounded(total.mean((2, 3), keepdims=True), "s2", 131))


def test_a_quantized_gemm_is_one_step(build, random):
    tensors = {"x": codes(random, (3, 20), "uint8"), "w": codes(random, (7, 20), "int8"), "z": np.uint8(9)}
    tensors |= {
        "s": np.float32(0.01),
        "ws": scales(random, 7),
        "wz": np.zeros(7, np.int8),
        "b": codes(random, 7, "int32") >> 20,
    }
    model = build("y = com.microsoft.QGemm<transB = 1, alpha = 0.5>(x, s, z, w, ws, wz, b)", tensors)
    check(model, ((tensors["x"] - 9.0) @ tensors["w"].T + tensors["b"]) * 0.005 * tensors["ws"])
    assert ops(model) == ["MatMul"]


@pytest.mark.parametrize("is_even", [True, False])
def test_a_g_idx_chooses_scales_and_zero_points(build, random, is_even):
    groups = random.permutation(48) // 16 if is_even else random.integers(0, 3, 48)
    w, zeros, scale = random.integers(0, 16, (5, 48)), random.integers(0, 16, (5, 3)), scales(random, (5, 3))
    tensors = {
        "x": normal(random, (2, 48)),
        "w": pack(w, 4),
        "s": scale,
        "z": pack(zeros, 4),
        "g": np.int32(groups),
    }
    model = build("y = com.microsoft.MatMulNBits<K = 48, N = 5, block_size = 16>(x, w, s, z, g)", tensors)
    check(model, tensors["x"] @ ((w - zeros[:, groups]) * scale[:, groups]).T)
    assert ("b_block=[16, 1]" in model.tilefuse("inspect", "model.onnx").stdout) == is_even


def mixed(x, logits, expert):
    """By the two likeliest experts, whose probabilities are not normalized again."""
    shares = softmax(logits)
    return [sum(shares[t, e] * expert(x[t], e) for e in np.argsort(-logits[t])[:2]) for t in range(len(x))]


@pytest.mark.parametrize(
    ("attributes", "activate"),
    [
        ('activation_type = "silu"', lambda gate, up: silu(gate) * up),
        ('activation_type = "relu2"', lambda gate, up: np.maximum(gate, 0) ** 2 * up),
        ('activation_type = "swiglu", activation_beta = 1.0', lambda gate, up: silu(gate) * (up + 1)),
        ('activation_type = "swiglu", swiglu_fusion = 2', lambda gate, up: silu(gate) * up),
        ('activation_type = "geglu", swiglu_fusion = 2', lambda gate, up: fast_gelu(gate) * up),
    ],
)
def test_gated_experts(build, random, attributes, activate):
    tensors = normals(random, x=(5, 6), logits=(5, 4), gate=(4, 3, 6), up=(4, 3, 6), down=(4, 6, 3))
    tensors["logits"][:, 1] = -9  # An expert without tokens.
    x, logits, gate, up, down = tensors.values()
    tensors["both"] = np.hstack([gate, up])
    layers = "both, , down" if "fusion" in attributes else "gate, , down, , up"
    model = build(f"y = com.microsoft.MoE<k = 2, {attributes}>(x, logits, {layers})", tensors, "x logits")
    check(model, mixed(x, logits, lambda row, e: down[e] @ activate(gate[e] @ row, up[e] @ row)))


def test_quantized_experts_keep_their_codes(build, random):
    first, second = random.integers(0, 256, (3, 16, 32)), random.integers(0, 16, (3, 32, 16))
    tensors = normals(random, x=(5, 32), logits=(5, 3)) | {"w1": pack(first, 8), "w2": pack(second, 4)}
    tensors |= {"s1": scales(random, (3, 16, 2)) / 50, "s2": scales(random, (3, 32, 1))}
    node = """y = com.microsoft.QMoE<k = 2, block_size = 16, fc1_expert_weight_bits = 8>
              (x, logits, w1, s1, , w2, s2)"""
    first, second = (first - 128) * tensors["s1"].repeat(16, 2), (second - 8) * tensors["s2"]
    model = build(node, tensors, "x logits")
    check(
        model,
        mixed(tensors["x"], tensors["logits"], lambda row, e: second[e] @ np.maximum(first[e] @ row, 0)),
    )
    products = [step for step in model.inspect()["steps"] if step["op"] in ("MatMul", "Dequantize")]
    # The last one sums each token's experts.
    assert ["b_scaled" in str(step["attributes"]) for step in products] == [True, True, False]


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("Attention<num_heads = 0>(x, w)", "num_heads"),
        ("Attention<num_heads = 3>(x, w)", "3 heads"),
        ("Attention<num_heads = 2>(w, w)", "must have 3 axes"),
        ("Attention<num_heads = 2, qkv_hidden_sizes = [8, 8]>(x, w)", "qkv_hidden_sizes"),
        ("Attention<num_heads = 2, do_rotary = 1>(x, w)", "'do_rotary'"),
        ("Attention<num_heads = 2>(x, w, , ids)", "does not suit a batch of 2"),
        ("Attention<num_heads = 2>(x, w, , , x)", "cache"),
        ("MultiHeadAttention<num_heads = 2>(x)", "packed input"),
        ("MultiHeadAttention<num_heads = 2>(x, x, x, v)", "the bias is [8], but must be [24]"),
        ("MultiHeadAttention<num_heads = 2>(x, x, x, , , , , , ids)", "input 8 is not supported"),
        ("EmbedLayerNormalization(ids, , w, w, , v, v)", "input_ids"),
        ('FusedGemm<activation = "Abs", transB = 1>(w, w)', "Abs"),
        ('FusedConv<activation = "Clip">(x, x)', "0 activation_params, not 2"),
        ("FusedMatMul<transBatchA = 1>(w, w)", "no batch"),
        ("QLinearAdd(q, v, , q, s, , s)", "not one number"),
        ("QLinearSigmoid(x, s, , s)", "float32"),
        ("QLinearConcat<axis = 0>(s, , q)", "input 3 is missing"),
        ("MatMulBnb4<K = 8, N = 2, block_size = 16, quant_type = 2>(x, q, s)", "quant_type 2"),
        ("MoE<k = 3>(x, logits, x, , x)", "more than its experts"),
        ("MoE<use_sparse_mixer = 1>(x, logits, x, , x)", "'use_sparse_mixer'"),
        ('MoE<activation_type = "swiglu">(x, logits, x, , x)', "swiglu_fusion"),
        ('QMoE<quant_type = "fp4">(x, logits, q, s, , q, s)', "'fp4'"),
    ],
)
def test_refusals_name_the_node_and_the_fault(build, random, node, words):
    tensors = normals(random, x=(2, 3, 8), w=(8, 24), v=8, s=(), logits=(6, 2))
    tensors |= {"ids": np.int32([1, 2, 3]), "q": np.ones(8, np.uint8)}
    message = build(f"[culprit] y = com.microsoft.{node}", tensors).refusal()
    assert "culprit" in message
    assert words in message
