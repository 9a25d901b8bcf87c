"""--tensor-parallel cuts quantized weights between their blocks, so that no code or scale changes."""

import numpy as np
import pytest

from tests.command.codes import codes, n_bits_weight, normal, product, relative_error, scales
from tests.command.sharding import GATHER, REDUCE, assert_matches, reference, shard, weight

# The extent of a block along K.
BLOCKS = {
    "int8": 32,
    "int4": 32,
    "mxfp4": 32,
    "nvfp4": 16,
    "mxfp8": 32,
    "fp8": 128,
    "hifloat8": 128,
    "bf16": 16,
}
GATED = """g = MatMul(x, gate)  a = Tanh(g)  u = MatMul(x, up)  h = Mul(a, u)  y = MatMul(h, down)
           logits = MatMul(x, head)"""
PLAIN = "h = MatMul(x, up) r = Tanh(h) y = MatMul(r, down)"


def check_against_the_unsharded_plan(build, random, ranks, block, *flags):
    # The last block is short, and the blocks do not divide among the ranks.
    width, hidden = 128, 6 * 128 + 72
    sizes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width), "head": (width, hidden)}
    tensors = {
        "x": normal(random, (9, width)),
        **{name: weight(random, *size) for name, size in sizes.items()},
    }
    model = build(GATED, tensors, outputs="y logits")
    steps, shares = shard(model, ranks, *flags)
    assert sorted(steps) == [GATHER, "AllReduce" if "--no-fuse" in flags else REDUCE]
    assert shares.max() < 1 / ranks + block / hidden + 0.01
    assert_matches(model.run_plan(), model.run(*flags))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("format", BLOCKS)
def test_each_format(build, random, format, ranks):
    check_against_the_unsharded_plan(build, random, ranks, BLOCKS[format], "--quantize", format)


@pytest.mark.parametrize(
    ("block", "flags"),
    [
        (32, "int8 --activations int8"),
        (32, "int4 --activations int8 --split-k 2"),
        (32, "nvfp4 --activations int8"),
        (48, "int4 --block-size 24"),
        (80, "fp8 --block-size 40"),
        (32, "int4 --exclude y"),
        (32, "int4 --exclude u"),
        (32, "mxfp4 --no-fuse"),
    ],
)
def test_with_other_flags(build, random, block, flags):
    check_against_the_unsharded_plan(build, random, 3, block, "--quantize", *flags.split())


def test_a_tied_embedding(build, random):
    table = weight(random, 64, 500).T
    tensors = {"x": np.int64([499, 0, 250]), "table": table, "head": table.T}
    model = build("h = Gather(table, x) y = MatMul(h, head)", tensors, "x", "h y")
    assert_matches(model.run("--quantize", "int4", "--tensor-parallel", 2), model.run("--quantize", "int4"))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("bits", "block", "zero_points"), [(4, 32, None), (4, 16, "packed"), (2, 64, "packed"), (8, 32, "float")]
)
def test_matmul_n_bits(build, random, bits, block, zero_points, ranks):
    tensors, nodes, matrices = {"x": normal(random, (5, 64)) / 2**bits}, [], []
    for name, source, depth, columns in ("h", "x", 64, 440), ("y", "r", 440, 64):
        parts, matrix = n_bits_weight(random, depth, columns, bits, block, zero_points)
        tensors.update({f"{name}{part}": value for part, value in parts.items()})
        attributes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
        operands = ", ".join([source, *(f"{name}{part}" for part in parts)])
        nodes.append(f"{name} = com.microsoft.MatMulNBits<{attributes}>({operands})")
        matrices.append(matrix)
    model = build(" r = Relu(h) ".join(nodes), tensors)
    steps, shares = shard(model, ranks)
    assert steps == [REDUCE]
    assert shares.max() < 1 / ranks + block / 440
    expected = product(np.maximum(product(tensors["x"], matrices[0]), 0), matrices[1])
    assert relative_error(model.run_plan(), expected) < 1e-6


@pytest.mark.parametrize("flags", [[], ["--no-fuse"]])
@pytest.mark.parametrize(
    ("attributes", "scale_shape"),
    [
        ("axis = 1", lambda k, n: ()),
        ("axis = 1", lambda k, n: (n,)),
        ("axis = 0", lambda k, n: (k,)),
        ("axis = 0, block_size = 24", lambda k, n: (-(-k // 24), n)),
        ("axis = 1, block_size = 40", lambda k, n: (k, -(-n // 40))),
    ],
    ids=["tensor", "columns", "rows", "blocks along K", "blocks along N"],
)
def test_dequantize_linear(build, random, attributes, scale_shape, flags):
    tensors, nodes = {"x": normal(random, (5, 64))}, PLAIN
    for name, shape in ("up", (64, 700)), ("down", (700, 64)):
        scale = np.asarray(scales(random, scale_shape(*shape)) / np.float32(300))
        tensors.update({f"{name}_q": codes(random, shape, "uint8"), f"{name}_s": scale})
        tensors[f"{name}_z"] = codes(random, scale.shape, "uint8")
        nodes = f"{name} = DequantizeLinear<{attributes}>({name}_q, {name}_s, {name}_z) {nodes}"
    model = build(nodes, tensors)
    steps, shares = shard(model, 3, *flags)
    assert steps == ["AllReduce" if flags else REDUCE]
    assert shares.max() < 0.42
    assert_matches(model.run_plan(), reference(model))


def test_qdq_around_every_matmul(build, random):
    nodes = """xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)
               up = DequantizeLinear(up_q, unit)  h = MatMul(xd, up)  r = Relu(h)
               rq = QuantizeLinear(r, step, zero)  rd = DequantizeLinear(rq, step, zero)
               down = DequantizeLinear(down_q, unit)  p = MatMul(rd, down)
               pq = QuantizeLinear(p, step, zero)  y = DequantizeLinear(pq, step, zero)"""
    # With powers of two for scales every sum is exact, so no rounding can fall the other way.
    tensors = {"x": normal(random, (6, 64)), "step": np.float32(2**-5), "unit": np.float32(2**-10)}
    tensors.update(
        zero=np.uint8(120), up_q=codes(random, (64, 400), "int8"), down_q=codes(random, (400, 64), "int8")
    )
    model = build(nodes, tensors)
    steps, shares = shard(model, 3)
    assert steps == [REDUCE]
    assert shares.max() < 0.4
    np.testing.assert_array_equal(model.run_plan(), reference(model))


@pytest.mark.parametrize("flags", [[], ["--no-fuse"]])
def test_dynamic_quantization_takes_its_range_from_all_ranks(build, random, flags):
    def layer(source, name, result):
        return f"""{name}_x, {name}_s, {name}_z = DynamicQuantizeLinear({source})
            {name}_i = MatMulInteger({name}_x, {name}, {name}_z)  {name}_f = Cast<to = 1>({name}_i)
            {name}_m = Mul({name}_s, unit)  {result} = Mul({name}_f, {name}_m)"""

    tensors = {"x": normal(random, (6, 64)), "unit": np.float32(2**-10)}
    tensors.update(up=codes(random, (64, 400), "int8"), down=codes(random, (400, 64), "int8"))
    tensors["up"][:, :200] //= 8
    model = build(f"{layer('x', 'up', 'h')} {layer('h', 'down', 'y')}", tensors)
    assert shard(model, 2, *flags)[1].max() < 0.55
    assert_matches(model.run_plan(), reference(model))
