"""Each fusion's pattern with its near misses, and `generate`, which plants some in a row.

A pattern takes a value of at least two axes, says whether it should fuse, and gives its result.
"""

import math

import ml_dtypes
import numpy as np

from tests.differential.builder import ONE, Axis, Builder
from tests.differential.surroundings import afterwards, leak, operand, rounded, side, weight


def like_or_new(g, axis, **options):
    """Square shapes are what hide a wrong axis."""
    return axis if g.chance(0.3) and not (options.get("fixed") and axis.symbol) else g.axis(**options)


def product(g, x):
    """By MatMul, with a weight that may be batched or transposed, or by Gemm."""
    depth, columns = x.shape[-1], like_or_new(g, x.shape[-2])
    scale = 1 / math.sqrt(max(depth.size, 1))
    if x.rank == 2 and g.chance(0.3):
        is_transposed = g.chance(0.5)
        b = weight(g, (columns, depth) if is_transposed else (depth, columns), scale)
        attributes = {"transB": int(is_transposed), "alpha": g.pick(1.0, -0.75), "beta": g.pick(1.0, 2.5)}
        shape = (x.shape[0], columns)
        return g.node("Gemm", [x, b, *([side(g, shape)] if g.chance(0.5) else [])], shape, **attributes)
    batch = x.shape[:-2] if g.chance(0.2) else ()
    if g.chance(0.2):
        return g.matmul(x, g.swap(weight(g, (*batch, columns, depth), scale)))
    return g.matmul(x, weight(g, (*batch, depth, columns), scale))


def leaky_relu(g, x):
    return g.apply("LeakyRelu", x, alpha=g.pick(0.01, 0.25, -0.5, 1.5))


def matmul_epilogue(g, x):
    sums = product(g, x)
    raises_rank = g.chance(0.1) and sums.rank < 5
    biased = g.apply(
        "Add", sums, weight(g, (Axis(2), *[ONE] * sums.rank)) if raises_rank else side(g, sums.shape)
    )
    y = leaky_relu(g, rounded(g, biased) if g.chance(0.1) else biased)
    g.expect(y, sums.name, not leak(g, sums, biased) and not raises_rank)
    return y


def dequantized_matmul(g, x):
    if x.shape[-1].symbol or 0 in x.sizes:
        return matmul_epilogue(g, x)
    shape = (x.shape[-1], like_or_new(g, x.shape[-1], fixed=True, least=1))
    is_transposed = g.chance(0.3)
    sizes = [axis.size for axis in shape][:: -1 if is_transposed else 1]
    dtype = g.pick(
        np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
    )
    is_integer = "int" in np.dtype(dtype).name
    lowest = 0 if np.dtype(dtype).name.startswith("u") else -6

    def codes(sizes):
        return g.constant(g.random.integers(lowest, 7, sizes), dtype)

    axis, block = g.pick(0, 1), g.pick(2, 16, 32)
    blocks = [math.ceil(size / block) if position == axis else size for position, size in enumerate(sizes)]
    attributes, scale_sizes = g.pick(
        ({}, []), ({"axis": axis}, [sizes[axis]]), ({"axis": axis, "block_size": block}, blocks)
    )
    scale = g.constant(g.random.uniform(0.1, 0.5, scale_sizes) / math.sqrt(shape[0].size))
    inputs = [codes(sizes), scale, *([codes(scale_sizes)] if is_integer and g.chance(0.5) else [])]
    values = g.node("DequantizeLinear", inputs, map(Axis, sizes), **attributes)
    y = g.matmul(x, g.swap(values) if is_transposed else values)
    if not leak(g, values) and math.prod(sizes) > 1:
        g.expect(y, values.name, True)
    return y


def gelu(g, x):
    constants = {"root": math.sqrt(2), "one": 1, "half": 0.5}
    wrong = g.pick(*constants) if g.chance(0.25) else None
    root, one, half = (value * (1.05 if name == wrong else 1) for name, value in constants.items())
    has_other_operand = g.chance(0.1)
    erf = g.apply("Erf", g.apply("Div", x, root) if g.chance(0.5) else g.apply("Mul", x, 1 / root))
    gate = g.apply("Add", erf, one)
    first, second, third = g.pick((x, gate, half), (x, half, gate), (gate, half, x))
    first, third = (operand(g, x.shape) if has_other_operand and one is x else one for one in (first, third))
    y = g.apply("Mul", g.apply("Mul", first, second), third)
    g.expect(erf, "gelu(", not leak(g, erf, gate) and not wrong and not has_other_operand)
    return y


def silu(g, x):
    has_other_operand = g.chance(0.25)
    gate = g.apply("Sigmoid", x)
    y = g.apply("Mul", operand(g, x.shape) if has_other_operand else x, gate)
    g.expect(gate, "silu(", not leak(g, gate) and not has_other_operand)
    return y


def spelled_leaky_relu(g, x):
    slope = g.pick(0.25, 0.25, 1.5, -0.5, 0.0)
    scaled = g.apply("Mul", x, slope)
    is_maximum = g.chance(0.5)
    y = g.apply("Max", x, scaled) if is_maximum else g.apply("Where", g.apply("Less", x, 0), scaled, x)
    # Another LeakyRelu may share its step, so only its presence can be told.
    if not leak(g, scaled) and (slope == 0.25 or not is_maximum):
        g.expect(y, "leaky_relu(", True)
    return y


def normalization(g, x):
    if 0 in x.sizes:
        return x
    axes = [-2 if g.chance(0.15) else -1 for _ in range(2)]
    deviation = g.apply("Sub", x, g.mean(x, axes[0])) if g.chance(0.6) else x
    variance = g.mean(
        g.apply("Pow", deviation, 2) if g.chance(0.5) else g.apply("Mul", deviation, deviation), axes[1]
    )
    root = g.apply("Sqrt", g.apply("Add", variance, g.pick(1e-3, 0.5)))
    y = (
        g.apply("Div", deviation, root)
        if g.chance(0.5)
        else g.apply("Mul", deviation, g.apply("Reciprocal", root))
    )
    # With a wrong first mean, what follows it is still an RMSNorm.
    g.expect(root, "Normalize", not leak(g, variance, root) and axes[1] == -1)
    return g.apply("Add", g.apply("Mul", y, side(g, y.shape)), side(g, y.shape))


def attention(g, q):
    *batch, queries, depth = q.shape
    keys = like_or_new(g, queries, least=1)
    shared = [axis if g.chance(0.8) else ONE for axis in batch]
    scores = g.matmul(q, g.swap(operand(g, (*shared, keys, depth), 1 / math.sqrt(max(depth.size, 1)))))
    inner = [scores]
    if g.chance(0.7):
        inner.append(g.apply(g.pick("Mul", "Div"), inner[-1], g.pick(0.5, 2.0, -1.25)))
    if g.chance(0.5):
        inner.append(g.apply("Add", inner[-1], side(g, scores.shape)))
    if g.chance(0.3):
        shape = (queries if g.chance(0.5) else ONE, keys)
        is_seen = g.given(g.random.random([axis.size for axis in shape]) < 0.7, shape)
        inner.append(g.apply("Where", is_seen, inner[-1], g.pick(-np.inf, np.finfo(g.dtype).min)))
    axis = -2 if g.chance(0.15) and queries.size > 0 else -1
    weights = g.apply("Softmax", inner[-1], axis=axis)
    y = g.matmul(weights, operand(g, (*shared, keys, like_or_new(g, depth))))
    g.expect(weights, "Attention", not leak(g, *inner, weights) and axis == -1)
    return y


def rotation(g, x):
    half, last = Axis(g.pick(1, 2, 8, 9)), x.rank - 1
    x = g.matmul(x, weight(g, (x.shape[-1], Axis(2 * half.size)), 1 / math.sqrt(max(x.sizes[-1], 1))))
    front, back = (g.slice(x, last, start, half) for start in (0, half.size))
    fault = g.pick("order", "sign") if g.chance(0.25) else None
    parts = [g.apply("Neg", back), front] if fault != "sign" else [back, g.apply("Neg", front)]
    partners = g.node("Concat", parts[:: -1 if fault == "order" else 1], x.shape, axis=g.pick(last, -1))
    cosines, sines = (weight(g, x.shape[-g.pick(1, 2) :]) for _ in range(2))
    y = g.apply("Add", g.apply("Mul", x, cosines), g.apply("Mul", partners, sines))
    g.expect(partners, "Rotary", not leak(g, partners) and not fault)
    return y


def projections(g, x):
    if x.shape[-1].symbol:
        return x
    scale, parts, products = 1 / math.sqrt(max(x.sizes[-1], 1)), [], []
    for _ in range(g.pick(2, 3)):
        columns = g.axis(fixed=True, least=1)
        products.append(g.matmul(x, g.constant(g.normal((x.shape[-1], columns), scale))))
        parts.append(
            g.apply("Add", products[-1], g.constant(g.normal([columns]))) if g.chance(0.6) else products[-1]
        )
    if not leak(g, *products, *parts) and x.sizes[-1] > 0:
        g.expect(products[0], products[-1].name, True)
    return g.node("Concat", parts, (*x.shape[:-1], Axis(sum(part.sizes[-1] for part in parts))), axis=-1)


def convolution(g, x):
    if x.rank not in (3, 4) or x.shape[1].symbol or 0 in x.sizes or math.prod(x.sizes) > 2000:
        return matmul_epilogue(g, x)
    channels, spatial = x.sizes[1], x.rank - 2
    groups = g.pick(1, 1, channels)
    filters, taps, stride, dilation = (
        groups * g.pick(1, 2, 17 if groups == 1 else 1),
        g.pick(1, 3),
        g.pick(1, 2),
        g.pick(1, 2),
    )
    if g.has_special_values:
        dilation = 1  # The evaluator fills the gaps with zeros, which infinity turns into NaN.
    w = g.constant(
        g.normal(map(Axis, [filters, channels // groups, *[taps] * spatial]), 1 / math.sqrt(channels * taps))
    )
    # A symbolic length keeps its symbol only at a stride of 1.
    stride = 1 if any(axis.symbol for axis in x.shape[2:]) else stride
    lengths = [Axis((axis.size - 1) // stride + 1, axis.symbol) for axis in x.shape[2:]]
    attributes = {"strides": [stride] * spatial, "dilations": [dilation] * spatial, "group": groups}
    before = g.pick(lambda: x, lambda: leaky_relu(g, x), lambda: g.apply("Add", x, 1))()
    sums = g.node(
        "Conv",
        [before, w],
        (x.shape[0], Axis(filters), *lengths),
        pads=[taps // 2 * dilation] * 2 * spatial,
        **attributes,
    )
    if g.chance(0.5):
        statistics = [g.constant(g.random.uniform(0.5, 1.5, filters)) for _ in range(4)]
        scaled = g.node("BatchNormalization", [sums, *statistics], sums.shape, epsilon=g.pick(1e-5, 0.5))
    else:
        scaled = g.apply(g.pick("Mul", "Sub"), sums, side(g, sums.shape))
    y = leaky_relu(g, scaled)
    g.expect(y, sums.name, not leak(g, sums, scaled))
    return y


def all_reduce(g, x):
    g.ranks = 2
    sums = product(g, x)
    before = g.apply("Add", sums, side(g, sums.shape)) if g.chance(0.5) else sums
    total = g.apply("ai.tilefuse.AllReduce", before, op=g.pick("sum", "sum", "max", "prod"))
    g.expect(total, "MatMulAllReduce", not leak(g, sums, before))
    return g.apply("Add", total, side(g, total.shape))


PATTERNS = [
    matmul_epilogue,
    matmul_epilogue,
    dequantized_matmul,
    dequantized_matmul,
    gelu,
    silu,
    spelled_leaky_relu,
    normalization,
    attention,
    attention,
    rotation,
    projections,
    convolution,
    all_reduce,
]


def generate(seed):
    g = Builder(seed)
    rows = g.axis()
    x = operand(g, (*g.batch(2), rows, like_or_new(g, rows)))
    for pattern in g.random.choice(np.array(PATTERNS), g.pick(1, 1, 2, 3), replace=False):
        if math.prod(x.sizes) < 20_000:
            x = afterwards(g, pattern(g, x))
    g.output(x)
    return g.case()
