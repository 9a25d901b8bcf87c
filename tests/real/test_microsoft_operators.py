"""The operators of com.microsoft, against the runtime that defines them."""

import numpy as np
import pytest

from tests.command.codes import (
    assert_close,
    assert_same,
    block_quantized_table,
    codes,
    n_bits_weight,
    normal,
    relative_error,
    scales,
)
from tests.differential import microsoft
from tests.real.peer import open_peer


def peer_result(model):
    return open_peer(model.proto.SerializeToString()).run(None, model.inputs)[0]


@pytest.mark.parametrize("operator", microsoft.GENERATORS)
def test_generated_nodes(operator):
    seeds = range(120 if operator == "GroupQueryAttention" else 30)
    assert list(microsoft.failures(operator, seeds)) == []


# ONNX Runtime 1.26 is itself wrong for blocks of 512, and takes float zero points only with 4 bits.
@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")],
)
@pytest.mark.parametrize(
    ("depth", "block", "dtype"), [(75, 16, "float32"), (384, 128, "float32"), (96, 32, "float16")]
)
def test_matmul_n_bits(build, random, bits, zero_points, depth, block, dtype):
    tensors, _ = n_bits_weight(random, depth, 19, bits, block, zero_points, dtype)
    tensors |= {"x": normal(random, (2, 5, depth), dtype), "bias": normal(random, 19, dtype)}
    node = f"""y = com.microsoft.MatMulNBits<K = {depth}, N = 19, bits = {bits}, block_size = {block}>
               (x, w, s, {"z" if zero_points else ""}, , bias)"""
    model = build(node, tensors)
    assert_close(model.run(), peer_result(model), dtype)


@pytest.mark.parametrize("has_zero_point", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "gather_axis", "quantize_axis"),
    [
        ("uint8", 4, (9, 64), 0, 1),
        ("uint8", 4, (9, 48), 0, 1),
        ("uint8", 8, (9, 41), 0, 1),
        ("uint8", 4, (9, 3, 32), 0, 2),
        ("int4", 4, (9, 41), 0, 1),
        ("uint4", 4, (35, 7), 0, 0),
        ("int4", 4, (35, 7), 1, 0),
        ("uint4", 4, (3, 21, 5), 1, 1),
    ],
)
def test_gather_block_quantized(
    build, random, dtype, bits, shape, gather_axis, quantize_axis, has_zero_point
):
    tensors, _ = block_quantized_table(random, shape, dtype, bits, quantize_axis, has_zero_point)
    indices = random.integers(-shape[gather_axis], shape[gather_axis], (2, 4))
    node = f"""y = com.microsoft.GatherBlockQuantized
               <bits = {bits}, block_size = 16, gather_axis = {gather_axis}, quantize_axis = {quantize_axis}>
               (w, x, s{", z" * has_zero_point})"""
    model = build(node, {"x": indices, **tensors})
    assert_same(model.run(), peer_result(model))


@pytest.mark.parametrize(
    "node",
    [
        "Gelu(x)",
        "BiasGelu(x, b)",
        "FastGelu(x)",
        "FastGelu(x, b)",
        "QuickGelu(x)",
        "QuickGelu<alpha = 1.0>(x)",
        "FusedMatMul<alpha = 0.5, transB = 1>(x, x)",
        "FusedMatMul<transA = 1>(x, x)",
    ],
)
def test_small_fused_operators(build, random, node):
    model = build(f"y = com.microsoft.{node}", {"x": normal(random, (2, 3, 5)), "b": normal(random, 5)})
    np.testing.assert_allclose(model.run(), peer_result(model), atol=1e-5)


@pytest.mark.parametrize(
    ("direction", "dtype", "by_column", "optional"),
    [
        ("forward", "int8", False, ",,,,"),
        ("reverse", "uint8", False, "bias, , h, c,"),
        ("bidirectional", "int8", True, "bias, lengths, h, c, peepholes"),
    ],
)
def test_dynamic_quantize_lstm(build, random, direction, dtype, by_column, optional):
    """The two runtimes round the activations in their own ways, so both are held against the float LSTM."""
    sides, hidden = 1 + (direction == "bidirectional"), 24
    tensors = {"x": normal(random, (6, 3, 40)), "lengths": np.int32([6, 2, 4])}
    tensors |= {"bias": normal(random, (sides, 8 * hidden)), "peepholes": normal(random, (sides, 3 * hidden))}
    tensors |= {name: normal(random, (sides, 3, hidden)) for name in "hc"}
    for name, depth in ("w", 40), ("r", hidden):
        shape = (sides, 4 * hidden) if by_column else (sides,)
        stored, scale = codes(random, (sides, depth, 4 * hidden), dtype) // 2, scales(random, shape) / 20
        zero = np.full(shape, 60 if dtype == "uint8" else 0, dtype)
        values = (np.float32(stored) - zero.reshape(sides, 1, -1)) * scale.reshape(sides, 1, -1)
        tensors |= {name: values.swapaxes(1, 2), f"{name}q": stored, f"{name}s": scale, f"{name}z": zero}

    def lstm(operator, operands):
        node = (
            f'y, last_h, last_c = {operator}<hidden_size = {hidden}, direction = "{direction}">({operands})'
        )
        model = build(node, tensors, outputs="y last_h last_c")
        return model, open_peer(model.proto.SerializeToString()).run(None, model.inputs)

    _, exact = lstm("LSTM", f"x, w, r, {optional.rstrip(',')}".rstrip(", "))
    model, theirs = lstm("com.microsoft.DynamicQuantizeLSTM", f"x, wq, rq, {optional}, ws, wz, rs, rz")
    for unrounded, ours, other, wanted in zip(
        model.run("--activations", "float"), model.run(), theirs, exact
    ):
        assert_close(unrounded, wanted)
        assert relative_error(ours, wanted) < 1.2 * relative_error(other, wanted) < 0.03


def test_grouped_attention_normalizes_its_heads(build, random):
    """ONNX Runtime does so only on a GPU, so it gets the norms as nodes of their own."""
    tensors = {name: normal(random, (2, 3, heads * 16)) for name, heads in (("q", 4), ("k", 2), ("v", 2))}
    tensors |= {"last": np.int32([2, 2]), "total": np.int32(3), "apart": np.int64([0, 0, -1, 16])}
    tensors |= {
        "q_weight": normal(random, 16),
        "k_weight": normal(random, 16),
        "joined": np.int64([0, 0, -1]),
    }
    tensors |= {name: normal(random, (3, 8)) for name in ("cos", "sin")}
    node = """y, present_k, present_v = com.microsoft.GroupQueryAttention
              <num_heads = 4, kv_num_heads = 2, do_rotary = 1{}>({}, v, , , last, total, cos, sin{})"""
    norms = "".join(
        f"""{x}_heads = Reshape({x}, apart)
            {x}_normed = RMSNormalization<epsilon = {epsilon}>({x}_heads, {x}_weight)
            {x}_joined = Reshape({x}_normed, joined) """
        for x, epsilon in (("q", 0.1), ("k", 0.3))
    )
    expected = peer_result(build(norms + node.format("", "q_joined, k_joined", ""), tensors, "q k v"))
    fused = node.format(
        ", qk_norm_epsilon = 0.1, k_norm_epsilon = 0.3", "q, k", "," * 6 + "q_weight, k_weight"
    )
    assert_close(build(fused, tensors, "q k v").run(), expected)
