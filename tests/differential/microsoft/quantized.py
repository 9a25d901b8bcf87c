"""Generators of the operators on codes."""

import numpy as np

from tests.differential.microsoft.draw import Fed, batch_of, generates
from tests.differential.microsoft.fused import convolution, matrix_shapes, window


def quantized(d, dtype, shape=None):
    """A scale and a zero point, after codes if there is a shape."""
    codes = [] if shape is None else [Fed(d.codes(dtype, *shape))]
    return [*codes, d.scale(), d.codes(dtype)]


def byte_type(d):
    return d.pick(np.int8, np.uint8)


@generates("QuantizeLinear", "DequantizeLinear")
def quantize_linear(d):
    dtype, shape = d.pick(np.int8, np.uint8, np.int16, np.uint16), d.shape()
    axis = d.maybe(d.size(-len(shape), len(shape) - 1))
    count = [] if axis is None else [shape[axis]]
    x = d.normal(*shape, scale=3) if d.operator == "QuantizeLinear" else d.codes(dtype, *shape)
    return d.trial([Fed(x), d.scale(*count), d.codes(dtype, *count)], {"axis": axis})


def broadcast_shapes(d, count):
    shape = d.shape()
    return [[d.pick(size, size, 1) for size in shape[d.size(0, 1) :]] for _ in range(count)]


@generates("QLinearAdd", "QLinearMul")
def qlinear_binary(d):
    dtype, (a, b) = byte_type(d), broadcast_shapes(d, 2)
    return d.trial([*quantized(d, dtype, a), *quantized(d, dtype, b), d.scale(), d.maybe(d.codes(dtype))])


@generates("QLinearSigmoid", "QLinearLeakyRelu")
def qlinear_unary(d):
    dtype, alpha = byte_type(d), d.maybe(0.3) if d.operator == "QLinearLeakyRelu" else None
    return d.trial([*quantized(d, dtype, d.shape()), *quantized(d, dtype)], {"alpha": alpha})


@generates("QLinearSoftmax")
def qlinear_softmax(d):
    dtype, shape = byte_type(d), [size + 1 for size in d.shape(2)]
    attributes = {"opset": d.pick(11, 13), "axis": d.maybe(d.size(-len(shape), len(shape) - 1), 0.8)}
    return d.trial([*quantized(d, dtype, shape), np.float32(1 / 256), dtype(np.iinfo(dtype).min)], attributes)


@generates("QLinearConcat")
def qlinear_concat(d):
    dtype, shape = byte_type(d), d.shape()
    axis, operands = d.size(-len(shape), len(shape) - 1), quantized(d, dtype)
    for _ in range(d.size(1, 3)):
        shape[axis] = d.size()
        operands += quantized(d, dtype, shape)
    return d.trial(operands, {"axis": axis})


@generates("QLinearWhere")
def qlinear_where(d):
    dtype, (condition, *shapes) = byte_type(d), broadcast_shapes(d, 3)
    operands = [one for shape in (*shapes, None) for one in quantized(d, dtype, shape)]
    return d.trial([Fed(np.asarray(d.normal(*condition) > 0)), *operands])


def laid_out(image, has_channels_last):
    return [image[0], *image[2:], image[1]] if has_channels_last else image


@generates("QLinearAveragePool", "QLinearGlobalAveragePool")
def qlinear_pool(d):
    dtype, axes, attributes = byte_type(d), d.size(1, 3), {"channels_last": d.size(0, 1)}
    image = laid_out(
        [d.size(1, 2), d.size(), *(d.size(5, 8) for _ in range(axes))], attributes["channels_last"]
    )
    if d.operator == "QLinearAveragePool":
        attributes |= window(d, axes, has_dilations=False) | {"count_include_pad": d.size(0, 1)}
        if "pads" in attributes and not attributes["count_include_pad"]:
            attributes |= {"pads": None, "ceil_mode": d.size(0, 1)} if d.chance() else {}
    operands = [*quantized(d, dtype, image), *quantized(d, dtype)]
    return d.trial(operands, attributes)


@generates("NhwcMaxPool")
def nhwc_max_pool(d):
    image = [d.size(1, 2), d.size(5, 8), d.size(5, 8), d.size()]
    return d.trial([batch_of(d.codes(byte_type(d), *image))], window(d, 2) | {"ceil_mode": d.maybe(0)})


@generates("QLinearConv")
def qlinear_conv(d):
    (attributes, image, weight), is_last = convolution(d), d.size(0, 1)
    operands = quantized(d, np.uint8, laid_out(image, is_last))
    operands += [d.weight_codes(np.int8, *weight), d.scale(*weight[: d.size(0, 1)]), np.int8(0)]
    operands += [d.scale(around=0.2), d.codes(np.uint8), d.maybe(d.integers(-999, 999, weight[0]))]
    return d.trial(operands, attributes | {"channels_last": is_last})


def quantized_weight(d, shape, columns):
    """The codes, the scale and the zero point."""
    dtype, count = byte_type(d), d.pick([], [columns])
    return d.weight_codes(dtype, *shape), d.scale(*count), d.weight_codes(dtype, *count)


@generates("MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def scaled_matmul(d):
    shape, columns = [*d.shape(1, 2), d.size(1, 40)], d.size(1, 20)
    w, scale, zero = quantized_weight(d, [shape[-1], columns], columns)
    rest = [d.maybe(zero), d.maybe(d.normal(columns))]
    if d.operator == "DynamicQuantizeMatMul":
        return d.trial([batch_of(d.normal(*shape)), w, scale, *rest])
    x, x_scale, x_zero = quantized(d, d.pick(np.uint8, w.dtype.type), shape)
    return d.trial([x, w, Fed(x_scale), scale, d.maybe(x_zero), *rest])


@generates("QGemm")
def qgemm(d):
    attributes, a, b, y = matrix_shapes(d)
    weight = quantized_weight(d, b, y[1])
    dtype = d.pick(np.uint8, weight[0].dtype.type)
    operands = [*quantized(d, dtype, a), *weight]
    operands.append(d.maybe(d.integers(-9999, 9999, *y[d.size(0, 2) :])))
    return d.trial(operands + d.pick([], [d.scale(around=0.2), d.codes(dtype)]), attributes)


@generates("MatMulNBits")
def matmul_n_bits(d):
    """With a g_idx that is in order, in GPTQ's order, or has groups of any size."""
    block, blocks, columns = d.pick(16, 32), d.size(1, 4), d.size(1, 20)
    depth = block * blocks
    in_order = np.arange(depth, dtype=np.int32) // block
    groups = d.pick(in_order, d.random.permutation(in_order), d.integers(0, blocks - 1, depth))
    operands = [batch_of(d.normal(*d.shape(1, 2), depth)), d.codes(np.uint8, columns, blocks, block // 2)]
    # Beside a g_idx, ONNX Runtime overlooks zero points that are packed.
    operands += [
        d.scale(columns, blocks),
        d.maybe(d.integers(0, 15, columns, blocks, dtype=np.float32)),
        groups,
    ]
    return d.trial([*operands, d.maybe(d.normal(columns))], {"K": depth, "N": columns, "block_size": block})


@generates("MatMulBnb4")
def matmul_bnb4(d):
    depth, columns, block = d.size(1, 70), d.size(1, 20), d.pick(16, 64)
    attributes = {"K": depth, "N": columns, "block_size": block, "quant_type": d.size(0, 1)}
    x = d.normal(*d.shape(1, 2), depth)
    operands = [
        batch_of(x),
        d.codes(np.uint8, -(-depth * columns // 2)),
        d.scale(-(-depth * columns // block)),
    ]
    return d.trial(operands, attributes)
