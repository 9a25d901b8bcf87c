"""ONNX's operators on quantized tensors, against NumPy and ONNX's reference evaluator."""

import numpy as np
import pytest

from tests.command.codes import FLOAT_CODES, INTEGER_CODES, assert_same, codes, dequantize, normal, scales
from tests.command.model import onnx_type
from tests.evaluator import evaluator_of

SHAPE = (3, 21, 5)
# The attributes, the shape of the scale, and the block that they mean.
GRANULARITIES = [
    ("axis = 1", (), (0, 0, 0)),
    ("axis = 1", (21,), (0, 1, 0)),
    ("axis = -3", (3,), (1, 0, 0)),
    ("axis = 1, block_size = 8", (3, 3, 5), (1, 8, 1)),
    ("axis = -1, block_size = 2", (3, 21, 3), (1, 1, 2)),
]


def reference(model):
    return evaluator_of(model.proto).run(None, model.inputs)


def for_each_granularity(build, op, x, make_scale, make_zero_point, inputs="x", more=""):
    """One model with an output for each of GRANULARITIES."""
    tensors, nodes = {"x": x}, []
    for i, (attributes, shape, _) in enumerate(GRANULARITIES):
        tensors[f"s{i}"] = make_scale(shape)
        if make_zero_point:
            tensors[f"z{i}"] = make_zero_point(shape)
        nodes.append(f"y{i} = {op}<{attributes}{more}>(x, s{i}{f', z{i}' if make_zero_point else ''})")
    outputs = " ".join(node.split()[0] for node in nodes)
    return build(
        "\n".join(nodes), tensors, " ".join(tensors) if inputs == "all" else inputs, outputs
    ), tensors


@pytest.mark.parametrize(
    ("dtype", "scale_type", "inputs"),
    [(dtype, "float32", "x") for dtype in [*INTEGER_CODES, *FLOAT_CODES, "int16", "uint16"]]
    + [
        ("int4", "float16", "all"),
        ("uint8", "bfloat16", "all"),
        ("float4_e2m1fn", "float16", ""),
        ("uint2", "float32", ""),
    ],
)
def test_dequantize_linear(build, random, dtype, scale_type, inputs):
    x = codes(random, SHAPE, dtype)
    zero_points = None if dtype in FLOAT_CODES else lambda shape: codes(random, shape, dtype)
    model, tensors = for_each_granularity(
        build, "DequantizeLinear", x, lambda shape: scales(random, shape, scale_type), zero_points, inputs
    )
    for i, (actual, (_, shape, block)) in enumerate(zip(model.run(), GRANULARITIES)):
        aligned = [-1 if extent else 1 for extent in block] if len(shape) == 1 else shape
        scale, zero_point = (tensors.get(f"{name}{i}", np.zeros(shape)).reshape(aligned) for name in "sz")
        assert_same(actual, dequantize(x, scale, block, zero_point).astype(scale_type))


@pytest.mark.parametrize(
    ("dtype", "float_type", "inputs"),
    [(dtype, "float32", "x") for dtype in [*INTEGER_CODES, *FLOAT_CODES, "int16", "uint16"]]
    + [
        ("int4", "float16", "all"),
        ("int8", "bfloat16", "all"),
        ("float8_e4m3fn", "float16", "x"),
        ("uint4", "float32", ""),
    ],
)
def test_quantize_linear(build, random, dtype, float_type, inputs):
    x = (normal(random, SHAPE) * np.exp2(random.integers(-6, 8, SHAPE))).astype(float_type)
    zero_points = None if dtype in FLOAT_CODES else lambda shape: codes(random, shape, dtype)
    model, _ = for_each_granularity(
        build,
        "QuantizeLinear",
        x,
        lambda shape: scales(random, shape, float_type),
        zero_points,
        inputs,
        f", output_dtype = {onnx_type(np.dtype(dtype))}",
    )
    for actual, expected in zip(model.run(), reference(model)):
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "saturate", "x", "expected"),
    [
        ("int8", 1, [0.5, 1.5, -2.5, 127.5, np.inf, -1e30], [0, 2, -2, 127, 127, -128]),
        ("float4_e2m1fn", 1, [0.25, 0.75, 2.5, 5, 7, -np.inf], [0, 1, 2, 4, 6, -6]),
        ("float8_e4m3fn", 1, [17, 464, 465, -np.inf, np.nan], [16, 448, 448, -448, np.nan]),
        ("float8_e4m3fn", 0, [17, 464, 465, -np.inf, np.nan], [16, 448, np.nan, np.nan, np.nan]),
        ("float8_e5m2", 1, [61439, 61440, -np.inf], [57344, 57344, -57344]),
        ("float8_e5m2", 0, [61439, 61440, -np.inf], [57344, np.inf, -np.inf]),
    ],
)
def test_ties_go_to_even_and_overflow_follows_saturate(build, dtype, saturate, x, expected):
    node = f"y = QuantizeLinear<saturate = {saturate}, output_dtype = {onnx_type(np.dtype(dtype))}>(x, s)"
    assert_same(build(node, {"x": np.float32(x), "s": np.float32(1)}).run(), np.array(expected).astype(dtype))


def test_one_plan_takes_any_number_of_blocks(build, random):
    nodes = """q = QuantizeLinear<axis = 1, block_size = 8, output_dtype = 22>(x, s)
               y = DequantizeLinear<axis = 1, block_size = 8>(q, s)"""
    tensors = {"x": normal(random, (1, 1)), "s": scales(random, (1, 1))}
    model = build(nodes, tensors, "x s", "q y", shapes={"x": ["m", "k"], "s": ["m", "blocks"]})
    model.compile()
    for rows, depth, blocks in [(1, 1, 1), (3, 19, 3), (2, 32, 4)]:
        model.inputs = {"x": normal(random, (rows, depth)), "s": scales(random, (rows, blocks))}
        for actual, expected in zip(model.run_plan(), reference(model)):
            assert_same(actual, expected)
    assert "'q'" in model.refusal(s=scales(random, (2, 3)))


@pytest.mark.parametrize("shape", [(), (7,), (2, 9, 33)])
@pytest.mark.parametrize("shift", [0, 10, -10])
def test_dynamic_quantize_linear(build, random, shape, shift):
    model = build(
        "y, s, z = DynamicQuantizeLinear(x)", {"x": np.float32(normal(random, shape) + shift)}, "x", "y s z"
    )
    for actual, expected in zip(model.run(), reference(model)):
        assert_same(actual, expected)


def test_zeros_are_quantized_with_a_scale_of_one(build):
    model = build("q, s, z = DynamicQuantizeLinear(x)", {"x": np.zeros((2, 3), np.float32)}, outputs="q s z")
    assert [one.tolist() for one in model.run()] == [[[0, 0, 0], [0, 0, 0]], 1, 0]


@pytest.mark.parametrize(
    ("shapes", "types", "inputs"),
    [
        ([(9, 70), (70, 19), (), ()], "uint8 int8", "a"),
        ([(9, 70), (70, 19), (9,), (19,)], "uint8 uint8", "a za"),
        ([(9, 9), (9, 9), (9,), (9,)], "int8 int8", "a b za zb"),
        ([(1, 1030), (1030, 5), (1,), (5,)], "int8 uint8", "a za"),
        ([(2, 1, 4, 33), (3, 33, 6), (2, 1, 4, 1), (3, 1, 6)], "uint8 int8", "a b za zb"),
        ([(2, 4, 33), (33, 6), (2, 4, 1), (6,)], "int8 uint8", "a za"),
        ([(33,), (33, 6), (), (6,)], "uint8 int8", "a"),
        ([(2, 4, 33), (33,), (), ()], "uint8 uint8", "a b"),
        ([(33,), (33,), (), ()], "int8 int8", "a"),
    ],
)
def test_matmul_integer_is_exact(build, random, shapes, types, inputs):
    a, b, za, zb = (codes(random, shape, dtype) for shape, dtype in zip(shapes, types.split() * 2))
    model = build("y = MatMulInteger(a, b, za, zb)", {"a": a, "b": b, "za": za, "zb": zb}, inputs)
    expected = (a.astype(np.int32) - (za[:, None] if za.ndim == 1 else za)) @ (b.astype(np.int32) - zb)
    for flags in [], ["--split-k", 3], ["--no-fuse"]:
        assert_same(model.run(*flags), expected)


def test_matmul_integer_neither_saturates_nor_rounds(build):
    # Two of these products overflow 16 bits, and their sum is odd and beyond 2^24.
    tensors = {"x": np.full((5, 1001), 255, np.uint8), "w": np.full((1001, 20), -127, np.int8)}
    assert_same(
        build("y = MatMulInteger(x, w)", tensors).run(), np.full((5, 20), -255 * 127 * 1001, np.int32)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("left", "right"), [((), ()), ((), (11,)), ((2, 7, 1), (11,))])
def test_qlinear_matmul(build, random, dtype, left, right):
    tensors = {
        "x": codes(random, (2, 7, 40), dtype),
        "w": codes(random, (40, 11), dtype),
        "sy": np.float32(4),
    }
    tensors |= {"sx": scales(random, left), "sw": scales(random, right)}
    tensors |= {
        name: codes(random, shape, dtype) for name, shape in [("zx", left), ("zw", right), ("zy", ())]
    }
    model = build("y = QLinearMatMul(x, sx, zx, w, sw, zw, sy, zy)", tensors)
    assert_same(model.run(), reference(model)[0])


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("DequantizeLinear<axis = 1>(q, s4)", ["scale", "[4]", "[6]"]),
        ("DequantizeLinear<axis = 2>(q, s4)", ["axis"]),
        ("DequantizeLinear<axis = 0>(q, s4, z6)", ["zero point", "[6]", "[4]"]),
        ("DequantizeLinear(q, s, z6)", ["zero point"]),
        ("DequantizeLinear(q, s, unsigned)", ["uint8", "int8"]),
        ("DequantizeLinear<block_size = 2>(q, s4x2)", ["[4, 2]", "[4, 3]"]),
        ("DequantizeLinear<block_size = -3>(q, s4x2)", ["block_size", "-3"]),
        ("DequantizeLinear(q, s4x2)", ["[4, 2]"]),
        ("DequantizeLinear<output_dtype = 6>(q, s)", ["int32"]),
        ("QuantizeLinear<axis = 1>(x, s4)", ["[4]", "[6]"]),
        ("QuantizeLinear<block_size = 6>(x, s4x2)", ["[4, 2]", "[4, 1]"]),
        ("QuantizeLinear<output_dtype = 3>(x, s, unsigned)", ["uint8", "int8"]),
        ("QuantizeLinear<output_dtype = 9>(x, s)", ["bool"]),
        ("DynamicQuantizeLinear(q)", ["int8"]),
        ("MatMulInteger(q, w, z6)", ["zero point"]),
        ("MatMulInteger(q, w, z, z6)", ["zero point"]),
        ("MatMulInteger(x, w)", ["float32"]),
        ("QLinearMatMul(q, s, z, w, s4, z, s, z)", ["scale"]),
    ],
)
def test_errors_name_the_node(build, node, words):
    tensors = {"x": np.ones((4, 6), np.float32), "q": np.ones((4, 6), np.int8), "w": np.ones((6, 5), np.int8)}
    tensors |= {"s": np.float32(1), "s4": np.ones(4, np.float32), "s4x2": np.ones((4, 2), np.float32)}
    tensors |= {"z": np.int8(0), "z6": np.zeros(6, np.int8), "unsigned": np.uint8(0)}
    message = build(f"[culprit] y = {node}", tensors, "x q").refusal()
    assert all(word in message for word in ["culprit", *words]), message
