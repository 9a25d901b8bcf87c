"""Dequantization joins the matmul or gather that reads it, and the weights stay packed."""

import numpy as np
import pytest

from tests.command.codes import (
    assert_close,
    assert_same,
    blocks_of,
    codes,
    dequantize,
    n_bits_weight,
    normal,
    product,
    relative_error,
    scales,
)
from tests.command.model import onnx_type

DEPTH, COLUMNS = 256, 192
BLOCKED = "DequantizeLinear<axis = {}, block_size = 32, output_dtype = 1>"


def assert_right_every_way(model, expected, dtype="float32"):
    assert_close(model.run_plan(), expected, dtype)
    for flags in ["--split-k", 3], ["--no-fuse"], ["--reference"]:
        assert_close(model.run(*flags), expected, dtype)


def assert_one_matmul(report, nodes):
    assert [step["op"] for step in report["steps"]] == ["MatMul"]
    assert set(nodes.split()) <= set(report["steps"][0]["nodes"])
    assert not report["arena_bytes"]


# The shape of the codes, their blocks, the nodes from their values d to the weight b, and the same in NumPy.
PATHS = {
    "transpose": ((COLUMNS, DEPTH), (1, 32), "b = Transpose(d)", lambda d: d.T),
    "reshape": (
        (COLUMNS, 8, 32),
        (1, 1, 32),
        "r = Reshape(d, rows) b = Transpose(r)",
        lambda d: d.reshape(-1, DEPTH).T,
    ),
    "heads": ((DEPTH, 3, 64), (32, 1, 1), "b = Reshape(d, columns)", lambda d: d.reshape(DEPTH, -1)),
    "slice": ((DEPTH + 32, COLUMNS + 5), (32, 1), "b = Slice(d, starts, ends)", lambda d: d[32:, 3:-2]),
    "cast": (
        (DEPTH, COLUMNS),
        (32, 1),
        "h = Cast<to = 10>(d) b = Cast<to = 1>(h)",
        lambda d: d.astype(np.float16),
    ),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("dtype", "inputs"), [("uint4", "x"), ("int8", "x w s z")])
def test_it_fuses_through_rearrangements(build, random, path, dtype, inputs):
    shape, block, nodes, rearrange = PATHS[path]
    x, w = normal(random, (3, DEPTH)), codes(random, shape, dtype)
    scale, zero_point = scales(random, blocks_of(shape, block)), codes(random, blocks_of(shape, block), dtype)
    tensors = {"x": x, "w": w, "s": scale, "z": zero_point, "rows": np.array([-1, DEPTH])}
    tensors |= {"columns": np.array([DEPTH, -1]), "starts": np.array([32, 3]), "ends": np.array([999, -2])}
    model = build(f"d = {BLOCKED.format(block.index(32))}(w, s, z) {nodes} y = MatMul(x, b)", tensors, inputs)
    assert_one_matmul(model.inspect(), "d y")
    assert len(model.plan_bytes()) < w.size
    assert_right_every_way(model, product(x, rearrange(dequantize(w, scale, block, zero_point))))


@pytest.mark.parametrize(
    ("nodes", "rearrange"),
    [
        ("b = Slice(d, starts, ends)", lambda d: d[5:45]),
        ("b = Reshape(d, shape)", lambda d: d.reshape(40, -1)),
    ],
)
def test_a_rearrangement_that_breaks_blocks_is_explained_and_still_right(build, random, nodes, rearrange):
    x, w, scale = normal(random, (3, 40)), codes(random, (48, 10), "int4"), scales(random, (2, 10))
    tensors = {
        "x": x,
        "w": w,
        "s": scale,
        "starts": np.array([5]),
        "ends": np.array([45]),
        "shape": np.array([40, -1]),
    }
    model = build(f"d = {BLOCKED.format(0)}(w, s) {nodes} y = MatMul(x, b)", tensors)
    assert "cannot be moved past" in model.compile("--explain")
    assert_close(model.run_plan(), product(x, rearrange(dequantize(w, scale, (32, 1)))))


@pytest.mark.parametrize("scaling", ["Mul(centred, s)", "Mul(s, centred)"])
def test_a_spelled_out_dequantization_fuses(build, random, scaling):
    x, w = normal(random, (3, DEPTH)), codes(random, (8, 32, COLUMNS), "uint8")
    scale, zero_point = scales(random, (8, 1, COLUMNS)), 128 + normal(random, (8, 1, COLUMNS))
    nodes = (
        f"wide = Cast<to = 1>(w) centred = Sub(wide, z) d = {scaling} b = Reshape(d, shape) y = MatMul(x, b)"
    )
    model = build(nodes, {"x": x, "w": w, "s": scale, "z": zero_point, "shape": np.array([DEPTH, -1])})
    assert_one_matmul(model.inspect(), "wide centred d y")
    assert len(model.plan_bytes()) < 1.5 * w.size
    assert_right_every_way(model, product(x, ((w - zero_point) * scale).reshape(DEPTH, -1)))


# From the codes w, a scale s and an offset z for each column, to the weight b; and the same in NumPy.
SPELLINGS = {
    "offset": ("c = Cast<to = 1>(w) d = Add(c, z) b = Mul(d, s)", lambda w, s, z: (w + z) * s),
    "divisor": ("c = Cast<to = 1>(w) b = Div(c, s)", lambda w, s, z: w / s),
    "int32": (
        "c = Cast<to = 6>(w) i = Cast<to = 6>(z) d = Sub(c, i) f = Cast<to = 1>(d) b = Mul(f, s)",
        lambda w, s, z: (w - z) * s,
    ),
    "by way of half": ("c = Cast<to = 10>(w) f = Cast<to = 1>(c) b = Mul(f, s)", lambda w, s, z: w * s),
    "second scale": ("c = DequantizeLinear(w, s) b = Mul(c, third)", lambda w, s, z: w * s / 3),
    "flat": (
        "f = Reshape(w, flat) c = Cast<to = 1>(f) d = Mul(c, third) b = Reshape(d, matrix)",
        lambda w, s, z: w / 3,
    ),
    "inner axis": (
        "h = Reshape(w, heads) t = Slice(s, zero, width) "
        "c = DequantizeLinear<axis = 2>(h, t) b = Reshape(c, matrix)",
        lambda w, s, z: w * np.tile(s[:64], 6),
    ),
    "concat": (
        "p, q = Split<axis = 1, num_outputs = 2>(w) c = DequantizeLinear(p, third) "
        "d = DequantizeLinear(q, two) b = Concat<axis = 1>(c, d)",
        lambda w, s, z: w * np.repeat([1 / 3, 2], 192),
    ),
    "expand": ("c = DequantizeLinear(w, s) b = Expand(c, batch)", lambda w, s, z: (w * s)[None]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_keep_the_weight_packed(build, random, spelling):
    nodes, values = SPELLINGS[spelling]
    x, w = normal(random, (3, DEPTH)), codes(random, (DEPTH, 384), "int8")
    scale, offset = scales(random, 384), np.rint(9 * normal(random, 384))
    tensors = {"x": x, "w": w, "s": scale, "z": offset, "third": np.float32(1 / 3), "two": np.float32(2)}
    shapes = {
        "flat": [-1],
        "matrix": [DEPTH, -1],
        "heads": [DEPTH, 6, 64],
        "batch": [1, 1, 1],
        "zero": [0],
        "width": [64],
    }
    model = build(
        f"{nodes} y = MatMul(x, b)", tensors | {name: np.array(one) for name, one in shapes.items()}
    )
    assert_one_matmul(model.inspect(), "c b y")
    assert len(model.plan_bytes()) < 1.1 * w.size
    assert_right_every_way(model, product(x, values(w.astype(np.float64), scale, offset)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_weight_that_is_cast_stays_small_and_can_be_quantized(build, random, dtype):
    x, w = normal(random, (3, DEPTH)), normal(random, (DEPTH, COLUMNS), dtype)
    model = build("b = Cast<to = 1>(w) y = MatMul(x, b)", {"x": x, "w": w})
    assert model.inspect()["weight_bytes"] < 2.1 * w.size
    assert_right_every_way(model, product(x, w))
    assert model.inspect("--quantize", "int8")["weight_bytes"] < 1.1 * w.size
    assert relative_error(model.run_plan(), product(x, w)) < 0.01


@pytest.mark.parametrize("chosen", [np.int64(2), np.array([3, 0])])
def test_chosen_experts_are_gathered_as_codes(build, random, chosen):
    x, w, scale = (
        normal(random, (3, DEPTH)),
        codes(random, (4, DEPTH, 64), "int4"),
        scales(random, (4, 8, 64)),
    )
    nodes = f"d = {BLOCKED.format(1)}(w, s) b = Gather(d, chosen) y = MatMul(x, b)"
    model = build(nodes, {"x": x, "w": w, "s": scale, "chosen": chosen}, "x chosen")
    report = model.inspect()
    assert {"d", "y"} <= set(report["steps"][-1]["nodes"])
    assert report["arena_bytes"] < w[chosen].size
    assert report["weight_bytes"] < w.size
    assert_right_every_way(model, product(x, dequantize(w, scale, (1, 32, 1))[chosen]))


@pytest.mark.parametrize(
    ("left", "right", "left_batch", "right_batch", "inputs"),
    [
        ("float4_e2m1fn", "float4_e2m1fn", (), (), "a sa b sb"),
        ("float4_e2m1fn", "float4_e2m1fn", (2, 1), (3,), "a sa"),
        ("float8_e4m3fn", "float8_e5m2", (2,), (), "a sa b sb"),
        ("float8_e4m3fn", "float4_e2m1fn", (), (2,), "b sb"),
        ("int8", "int4", (2,), (2,), "a sb"),
        ("uint4", "float32", (), (2,), "b"),
        ("float8_e5m2", "float32", (2,), (), "a sa"),
        ("float32", "int2", (2, 1), (3,), "a b"),
    ],
)
def test_either_operand_or_both_with_a_short_last_block(
    build, random, left, right, left_batch, right_batch, inputs
):
    tensors, nodes, values = {}, "", []
    for name, dtype, shape, axis in (
        ("a", left, (*left_batch, 7, 107), -1),
        ("b", right, (*right_batch, 107, 19), -2),
    ):
        value = tensors[name] = codes(random, shape, dtype)
        if dtype == "float32":
            nodes += f"d{name} = Identity({name}) "
        else:
            block = np.ones(len(shape), int)
            block[axis] = 32
            scale = tensors[f"s{name}"] = scales(random, blocks_of(shape, block), "float8_e8m0fnu")
            nodes += f"d{name} = {BLOCKED.format(axis)}({name}, s{name}) "
            value = dequantize(value, scale, block)
        values.append(value)
    model = build(nodes + "y = MatMul(da, db)", tensors, inputs)
    assert_one_matmul(model.inspect(), "y")
    assert_right_every_way(model, product(*values))


def test_one_plan_takes_any_rows_and_columns(build, random):
    def inputs(rows, columns):
        a, b = codes(random, (rows, 72), "float4_e2m1fn"), codes(random, (72, columns), "float4_e2m1fn")
        return {"a": a, "b": b, "sa": scales(random, (rows, 3)), "sb": scales(random, (3, columns))}

    nodes = f"da = {BLOCKED.format(1)}(a, sa) db = {BLOCKED.format(0)}(b, sb) y = MatMul(da, db)"
    shapes = {"a": ["m", 72], "sa": ["m", 3], "b": [72, "n"], "sb": [3, "n"]}
    model = build(nodes, inputs(1, 1), "a b sa sb", shapes=shapes)
    assert_one_matmul(model.inspect(), "da db y")
    for given in inputs(1, 1), inputs(1, 77), inputs(70, 33):
        left, right = (
            dequantize(given["a"], given["sa"], (1, 32)),
            dequantize(given["b"], given["sb"], (32, 1)),
        )
        assert_close(model.run_plan(**given), product(left, right))
    assert model.run_plan(**inputs(0, 5)).shape == (0, 5)


@pytest.mark.parametrize("to", ["float32", "float16", "bfloat16"])
def test_gemm_and_an_epilogue_join_the_step(build, random, to):
    x, w, scale = normal(random, (9, DEPTH)), codes(random, (21, DEPTH), "int4"), scales(random, (21, 8))
    bias, residual = normal(random, 21), normal(random, (9, 21))
    nodes = f"""d = {BLOCKED.format(1)}(w, s) p = Gemm<transB = 1, alpha = 0.5>(x, d, bias)
                active = Relu(p) sum = Add(active, residual) y = Cast<to = {onnx_type(np.dtype(to))}>(sum)"""
    model = build(nodes, {"x": x, "w": w, "s": scale, "bias": bias, "residual": residual}, "x residual")
    assert_one_matmul(model.inspect(), "d p active sum")
    linear = product(x, dequantize(w, scale, (1, 32)).T) / 2 + bias
    assert_right_every_way(model, np.maximum(linear, 0) + residual, to)


@pytest.mark.parametrize("inputs", ["x", "x w s outer"])
def test_both_levels_of_nvfp4_fuse(build, random, inputs):
    x, w = normal(random, (3, DEPTH)), codes(random, (DEPTH, COLUMNS), "float4_e2m1fn")
    scale, outer = random.uniform(1, 448, (16, COLUMNS)).astype("float8_e4m3fn"), np.float32(0.003)
    nodes = """ds = DequantizeLinear(s, outer) d = DequantizeLinear<axis = 0, block_size = 16>(w, ds)
               y = MatMul(x, d)"""
    model = build(nodes, {"x": x, "w": w, "s": scale, "outer": outer}, inputs)
    report = model.inspect()
    assert_one_matmul(report, "ds d y")
    assert report["weight_bytes"] < 0.6 * w.size
    assert_right_every_way(model, product(x, dequantize(w, scale.astype(np.float32) * outer, (16, 1))))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 20])
def test_values_dequantized_to_half_precision_keep_that_rounding(build, random, half, rows):
    x, w, scale = normal(random, (rows, 64)), codes(random, (64, 24), "int8"), scales(random, (2, 24), half)
    nodes = "d = DequantizeLinear<axis = 0, block_size = 32>(w, s) b = Cast<to = 1>(d) y = MatMul(x, b)"
    model = build(nodes, {"x": x, "w": w, "s": scale})
    assert_one_matmul(model.inspect(), "d y")
    assert_right_every_way(model, product(x, dequantize(w, scale, (32, 1)).astype(half)))


@pytest.mark.parametrize("zero_points", [None, "packed"])
def test_quantized_projections_merge(build, random, zero_points):
    x = normal(random, (5, 96))
    tensors, nodes, expected = {"x": x}, "", {}
    for name in "qkv":
        parts, weight = n_bits_weight(random, 96, 21, 4, 32, zero_points)
        tensors |= {name + part: value for part, value in parts.items()}
        operands = ", ".join(name + part for part in parts)
        nodes += f"{name} = com.microsoft.MatMulNBits<K = 96, N = 21, block_size = 32>(x, {operands}) "
        expected[name] = product(x, weight)
    model = build(nodes + "kt = Transpose(k) scores = MatMul(q, kt) y = MatMul(scores, v)", tensors)
    assert set("qkv") <= set(model.inspect()["steps"][0]["nodes"])
    assert_right_every_way(model, expected["q"] @ expected["k"].T @ expected["v"])


@pytest.mark.parametrize(
    ("dtype", "block", "axis"),
    [("int4", (1, 32), 0), ("float8_e4m3fn", (32, 32), 0), ("int8", (0, 0), 0), ("uint4", (32, 1), 1)],
)
def test_a_lookup_reads_the_packed_table(build, random, dtype, block, axis):
    w, x = codes(random, (301, 203), dtype), np.array([[0, -1, 200], [33, 33, 1]])
    scale = scales(random, blocks_of(w.shape, block))
    nodes = f"d = ai.tilefuse.Dequantize<block = {list(block)}>(w, s) y = Gather<axis = {axis}>(d, x)"
    model = build(nodes, {"x": x, "w": w, "s": scale})
    report = model.inspect()
    assert (report["steps"][0]["op"], report["steps"][0]["nodes"]) == ("Lookup", ["d", "y"])
    assert report["weight_bytes"] + report["arena_bytes"] < 1.5 * w.size
    assert_same(model.run_plan(), dequantize(w, scale, block).take(x, axis))


def test_a_weight_that_is_also_an_output_is_right_in_both_places(build, random):
    x, w, scale = normal(random, (3, 40)), codes(random, (40, 9), "int4"), scales(random, (2, 9))
    y, d = build(
        f"d = {BLOCKED.format(0)}(w, s) y = MatMul(x, d)", {"x": x, "w": w, "s": scale}, "x", "y d"
    ).run()
    assert_same(d, dequantize(w, scale, (32, 1)))
    assert_close(y, product(x, d))


def test_no_fuse_leaves_a_quantized_operator_in_one_piece(build, random):
    tensors, weight = n_bits_weight(random, DEPTH, COLUMNS, 4, 32)
    x = normal(random, (3, DEPTH))
    node = f"y = com.microsoft.MatMulNBits<K = {DEPTH}, N = {COLUMNS}, block_size = 32>(x, w, s)"
    model = build(node, {"x": x, **tensors})
    assert_one_matmul(model.inspect("--no-fuse"), "y")
    assert_close(model.run_plan(), product(x, weight))
