"""The domain ai.tilefuse and the vendors' quantized operators, against definitions in NumPy."""

import numpy as np
import pytest

from tests.command.codes import (
    assert_close,
    assert_same,
    block_quantized_table,
    blocks_of,
    codes,
    dequantize,
    n_bits_weight,
    normal,
    pack,
    product,
    scales,
)
from tests.command.model import onnx_type


def hifloat8_value(code):
    if code in (0x00, 0x80):
        return np.nan if code else 0.0
    sign, bits = -1 if code & 0x80 else 1, f"{code & 0x7F:07b}"
    if code & 0x7F == 0x6F:
        return sign * np.inf
    for prefix, width in ("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0):
        if bits.startswith(prefix):
            field, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
            exponent = int("1" + field[1:], 2) * (-1) ** int(field[0]) if width else 0
            return sign * int("1" + mantissa, 2) * 2.0 ** (exponent - len(mantissa))
    return sign * 2.0 ** (int(bits, 2) - 23)


@pytest.mark.parametrize("inputs", ["x s", ""])
def test_every_hifloat8_code_in_square_blocks(build, random, inputs):
    x, scale = np.arange(256, dtype=np.uint8).reshape(16, 16), scales(random, (3, 2))
    model = build(
        'y = ai.tilefuse.Dequantize<format = "hifloat8", block = [6, 10]>(x, s)', {"x": x, "s": scale}, inputs
    )
    values = np.reshape([hifloat8_value(code) for code in range(256)], x.shape)
    assert_same(model.run(), dequantize(values, scale, (6, 10)))


def test_pairs_of_fp4_under_every_e8m0_scale(build, random):
    x, scale = codes(random, (128, 10), "float4_e2m1fn"), np.arange(256, dtype=np.uint8).reshape(128, 2)
    node = 'y = ai.tilefuse.Dequantize<format = "float4e2m1x2", scale_format = "e8m0", block = [7]>(x, s)'
    with np.errstate(over="ignore"):
        expected = dequantize(x, scale.view("float8_e8m0fnu"), (1, 7))
    assert_same(build(node, {"x": pack(x.view(np.uint8), 4), "s": scale}, "x s").run(), expected)


@pytest.mark.parametrize(
    ("dtype", "block", "scale_shape", "to"),
    [
        ("int8", [], (), "float32"),
        ("uint8", [], (9, 1), "float16"),
        ("int4", [4, 5], (2, 3, 3), "bfloat16"),
        ("uint4", [4, 5], (3, 3), "float32"),
        ("int8", [0, 2], (2, 1, 7), "float32"),
        ("uint8", [0], (9, 1), "float16"),
        ("int8", [2, 2, 2], (1, 5, 7), "float32"),
    ],
)
def test_dequantize_with_zero_points(build, random, dtype, block, scale_shape, to):
    x, scale, zero_point = (
        codes(random, (2, 9, 13), dtype),
        scales(random, scale_shape),
        codes(random, scale_shape, dtype),
    )
    attributes = f"to = {onnx_type(np.dtype(to))}" + (f", block = {block}" if block else "")
    model = build(f"y = ai.tilefuse.Dequantize<{attributes}>(x, s, z)", {"x": x, "s": scale, "z": zero_point})
    assert_same(model.run(), dequantize(x, scale, [1, 1, 1, *block][-3:], zero_point).astype(to))


def to_nz(x, c0):
    *batch, rows, columns = x.shape
    stored = np.zeros((*batch, -(-columns // c0), -(-rows // 16), 16, c0), x.dtype)
    row, column = np.indices((rows, columns))
    stored[..., column // c0, row // 16, row % 16, column % c0] = x
    return stored


@pytest.mark.parametrize(
    ("dtype", "shape", "c0"), [("float16", (32, 48), 16), ("int8", (2, 17, 33), 32), ("int4", (5, 67), 64)]
)
def test_to_and_from_nz(build, random, dtype, shape, c0):
    x = codes(random, shape, dtype)
    nodes = f"y = ai.tilefuse.ToNZ<c0 = {c0}>(x) back = ai.tilefuse.FromNZ(stored, size)"
    y, back = build(
        nodes, {"x": x, "stored": to_nz(x, c0), "size": np.array(shape[-2:])}, "x stored", "y back"
    ).run()
    assert_same(y, to_nz(x, c0))
    assert_same(back, x)


@pytest.mark.parametrize("inputs", ["x", "x stored"])
def test_a_weight_in_nz_is_multiplied(build, random, inputs):
    x, w, scale = normal(random, (3, 40)), codes(random, (40, 50), "int8"), scales(random, 50)
    nodes = "w = ai.tilefuse.FromNZ(stored, size) b = DequantizeLinear(w, s) y = MatMul(x, b)"
    model = build(nodes, {"x": x, "stored": to_nz(w, 32), "size": np.array(w.shape), "s": scale}, inputs)
    assert_close(model.run(), product(x, dequantize(w, scale, (0, 1))))


@pytest.mark.parametrize("zero_points", [None, "packed", "float"])
@pytest.mark.parametrize(
    ("bits", "block", "depth", "dtype"),
    [
        (2, 16, 75, "float32"),
        (4, 32, 75, "float32"),
        (8, 64, 128, "float32"),
        (4, 512, 1100, "float32"),
        (4, 32, 96, "float16"),
    ],
)
def test_matmul_n_bits(build, random, bits, block, depth, dtype, zero_points):
    tensors, weight = n_bits_weight(random, depth, 19, bits, block, zero_points, dtype)
    x, bias = normal(random, (2, 5, depth), dtype), normal(random, 19, dtype)
    node = f"""y = com.microsoft.MatMulNBits<K = {depth}, N = 19, bits = {bits}, block_size = {block}>
               (x, w, s, {"z" if zero_points else ""}, , bias)"""
    assert_close(build(node, {"x": x, "bias": bias, **tensors}).run(), product(x, weight) + bias, dtype)


def test_matmul_n_bits_takes_flat_run_time_weights_and_groups_in_order(build, random):
    tensors, weight = n_bits_weight(random, 96, 7, 4, 32, "packed")
    tensors |= {"s": tensors["s"].ravel(), "z": tensors["z"].ravel(), "x": normal(random, (3, 96))}
    node = "y = com.microsoft.MatMulNBits<K = 96, N = 7, block_size = 32>(x, w, s, z, groups)"
    model = build(node, {**tensors, "groups": np.arange(96, dtype=np.int32) // 32}, "x w s z")
    assert_close(model.run(), product(tensors["x"], weight))


@pytest.mark.parametrize("has_zero_point", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "gather_axis", "quantize_axis", "scale_type"),
    [
        ("uint8", 2, (9, 40), 0, 1, "float32"),
        ("uint8", 4, (9, 40), 0, 1, "float16"),
        ("uint8", 8, (9, 41), 0, 1, "float32"),
        ("uint8", 4, (9, 3, 48), 0, 2, "float32"),
        ("int4", 4, (9, 41), 0, 1, "float32"),
        ("uint4", 4, (35, 7), 0, 0, "float32"),
        ("int4", 4, (35, 7), 1, 0, "float16"),
        ("uint4", 4, (5, 41), 1, 1, "float32"),
        ("int4", 4, (3, 9, 21), 1, 2, "float32"),
        ("uint4", 4, (3, 21, 5), 1, 1, "float32"),
    ],
)
def test_gather_block_quantized(
    build, random, dtype, bits, shape, gather_axis, quantize_axis, scale_type, has_zero_point
):
    tensors, table = block_quantized_table(
        random, shape, dtype, bits, quantize_axis, has_zero_point, scale_type
    )
    indices = random.integers(-shape[gather_axis], shape[gather_axis], (2, 4))
    node = f"""y = com.microsoft.GatherBlockQuantized
               <bits = {bits}, block_size = 16, gather_axis = {gather_axis}, quantize_axis = {quantize_axis}>
               (w, x, s{", z" * has_zero_point})"""
    assert_same(build(node, {"x": indices, **tensors}).run(), table.take(indices, gather_axis))


@pytest.mark.parametrize("zero_points", [None, "packed"])
def test_an_embedding_that_reshapes_the_head_is_stored_once(build, random, zero_points):
    tensors, weight = n_bits_weight(random, 256, 512, 4, 32, zero_points)
    parameters = "s, z" if zero_points else "s"
    nodes = f"""table = Reshape(w, rows)
                h = com.microsoft.GatherBlockQuantized<block_size = 32>(table, x, {parameters})
                y = com.microsoft.MatMulNBits<K = 256, N = 512, block_size = 32>(h, w, {parameters})"""
    x = np.array([[0, 511, 77]])
    model = build(nodes, {"x": x, "rows": np.array([512, 128]), **tensors})
    assert [step["op"] for step in model.inspect()["steps"]] == ["Lookup", "MatMul"]
    assert len(model.plan_bytes()) < 1.3 * sum(tensor.nbytes for tensor in tensors.values())
    assert_close(model.run_plan(), product(weight.T[x], weight))
    assert "512" in model.refusal(x=x + 1)


@pytest.mark.parametrize(
    ("dtype", "float_type", "group", "scale_shape"),
    [
        ("int8", "float16", 0, (1,)),
        ("int8", "bfloat16", 0, (11,)),
        ("int4", "float16", 32, (3, 11)),
        ("int8", "float32", 0, (1, 11)),
    ],
)
def test_npu_matmul_adds_its_offset(build, random, dtype, float_type, group, scale_shape):
    x, w, bias = (
        normal(random, (4, 80), float_type),
        codes(random, (80, 11), dtype),
        normal(random, 11, float_type),
    )
    scale, offset = (
        scales(random, scale_shape, float_type),
        codes(random, scale_shape, "int4").astype(float_type),
    )
    node = f"""y = npu.NPUWeightQuantBatchMatmulV2<antiquant_group_size = {group}>
               (x, w, s, offset, none, none, bias)"""
    model = build(
        node, {"x": x, "w": w, "s": scale, "offset": offset, "bias": bias, "none": np.zeros(0, np.float32)}
    )
    weight = dequantize(w, scale, (group, 1), -offset).astype(float_type)
    assert_close(model.run(), product(x, weight) + bias.astype(np.float64), float_type)


def test_npu_matmul_quantizes_its_result(build, random):
    # Whole numbers and powers of two keep every step exact, so no tie can fall either way.
    x, w = codes(random, (4, 16), "int4").astype(np.float16), codes(random, (16, 11), "int4").astype(np.int8)
    scale, offset = scales(random, 11, "float8_e8m0fnu").astype(np.float32), np.full(11, 3.25, np.float32)
    tensors = {
        "x": x,
        "w": w,
        "s": np.float16([2]),
        "none": np.zeros(0, np.float16),
        "qs": scale,
        "qo": offset,
    }
    model = build("y = npu.NPUWeightQuantBatchMatmulV2(x, w, s, none, qs, qo, none)", tensors)
    assert_same(model.run(), np.rint(2 * product(x, w) * scale + offset).clip(-128, 127).astype(np.int8))


@pytest.mark.parametrize(("axis", "block", "to"), [(-1, (1, 32), "float16"), (0, (32, 1), "float32")])
def test_trt_mxfp8(build, random, axis, block, to):
    x = codes(random, (40, 70), "float8_e4m3fn")
    scale = scales(random, blocks_of(x.shape, block), "float8_e8m0fnu")
    attributes = f"axis = {axis}, block_size = 32, output_dtype = {onnx_type(np.dtype(to))}"
    model = build(
        f"y = trt.TRT_MXFP8DequantizeLinear<{attributes}>(x, s)", {"x": x, "s": scale.view(np.uint8)}
    )
    assert_same(model.run(), dequantize(x, scale, block).astype(to))


N_BITS = "com.microsoft.MatMulNBits<K = 32, N = 4, block_size = 16"
GATHER = "com.microsoft.GatherBlockQuantized<block_size = 16"


@pytest.mark.parametrize(
    ("node", "word"),
    [
        ("ai.tilefuse.Dequantize<block = [8]>(q, s)", "scale"),
        ("ai.tilefuse.Dequantize<block = [16]>(q, s, s3)", "zero point"),
        ("ai.tilefuse.Dequantize<block = [1, 1, 16]>(q, s)", "block"),
        ("ai.tilefuse.Dequantize<block = [-16]>(q, s)", "-16"),
        ('ai.tilefuse.Dequantize<block = [16], format = "fp6">(q, s)', "fp6"),
        ('ai.tilefuse.Dequantize<block = [16], format = "hifloat8">(x, s)', "float32"),
        ('ai.tilefuse.Dequantize<block = [16], scale_format = "e8m0">(q, s)', "float32"),
        ("ai.tilefuse.Dequantize<block = [16], to = 6>(q, s)", "int32"),
        ("ai.tilefuse.ToNZ(x)", "c0"),
        ("ai.tilefuse.ToNZ<c0 = 0>(x)", "c0"),
        ("ai.tilefuse.FromNZ(nz, size)", "[17, 8]"),
        (f"{N_BITS}, bits = 3>(x, w, s)", "bits"),
        (f"{N_BITS}, bits = 8>(x, w, s)", "weight"),
        (f"{N_BITS}>(x, w, s3)", "scale"),
        (f"{N_BITS}>(x, w, s, q)", "zero point"),
        (f"{N_BITS}>(x, w, s, , short)", "g_idx"),
        (f"{N_BITS}>(x, w, s, , , s3)", "bias"),
        (f"{N_BITS}, novelty = 1>(x, w, s)", "novelty"),
        (f"{GATHER}>(q, size, s)", "scale"),
        (f"{GATHER}, bits = 8>(q, size, s, w)", "zero point"),
        ("npu.NPUWeightQuantBatchMatmulV2<antiquant_group_size = 8>(x, signed, s3)", "scale"),
        ("npu.NPUWeightQuantBatchMatmulV2<antiquant_group_size = 8>(x, signed, s, s3)", "antiquant_offset"),
        ("trt.TRT_MXFP8DequantizeLinear(fp8, q)", "scale"),
        ("trt.TRT_MXFP8DequantizeLinear<block_size = 16>(fp8, s)", "float32"),
    ],
)
def test_errors_name_the_node(build, node, word):
    tensors = {
        "x": np.ones((4, 32), np.float32),
        "q": np.ones((4, 32), np.uint8),
        "w": np.ones((4, 2, 8), np.uint8),
    }
    tensors |= {
        "s": np.ones((4, 2), np.float32),
        "s3": np.ones((4, 3), np.float32),
        "size": np.array([17, 8]),
    }
    tensors |= {"nz": np.ones((1, 1, 16, 8), np.int8), "short": np.zeros(31, np.int32)}
    tensors |= {"signed": np.ones((32, 2), np.int8), "fp8": np.ones((4, 32), "float8_e4m3fn")}
    message = build(f"[culprit] y = {node}", tensors, "x q").refusal()
    assert "culprit" in message
    assert word in message


@pytest.mark.parametrize(
    ("node", "codes_shape", "scale_shape"),
    [
        ("ai.tilefuse.Dequantize<block = [1, 32]>(x, s)", (40, 64), (1, 2)),
        ("ai.tilefuse.Dequantize<block = [1, 32]>(x, s)", (1, 64), (5, 2)),
        ("ai.tilefuse.Dequantize<block = [1, 0]>(x, s)", (40, 64), ()),
        ("DequantizeLinear<block_size = 32>(x, s)", (40, 64), ()),
        ("com.microsoft.GatherBlockQuantized<block_size = 32>(x, i, s)", (8, 64), (1, 2)),
    ],
)
def test_a_scale_does_not_broadcast_along_a_blocked_axis(build, random, node, codes_shape, scale_shape):
    tensors = {"x": codes(random, codes_shape, "int4"), "s": scales(random, scale_shape), "i": np.array([0])}
    message = build(f"[culprit] y = {node}", tensors).refusal()
    assert "'culprit'" in message
    assert "scale" in message
