"""The operators of com.microsoft, against the runtime that defines them."""

import numpy as np
import pytest

from tests.command.codes import assert_close, assert_same, block_quantized_table, n_bits_weight, normal
from tests.real.peer import open_peer


def peer_result(model):
    return open_peer(model.proto.SerializeToString()).run(None, model.inputs)[0]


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
