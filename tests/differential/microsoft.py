"""Random nodes of com.microsoft, which run in tilefuse and in the runtime that defines them.

./dev exec python -m tests.differential.microsoft 0 200
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import tilefuse
from onnx import helper, numpy_helper

from tests.command.codes import pack
from tests.differential.trial import summary_of

GENERATORS = {}


@dataclass
class Fed:
    """An input of the model, with names for its first axes. Any other operand is usually a constant."""

    array: np.ndarray
    symbols: tuple = ()


@dataclass
class Trial:
    model: onnx.ModelProto
    inputs: dict
    # From all the outputs, the parts that the operator defines.
    specified: Callable


class Draw:
    def __init__(self, operator, seed):
        self.operator, self.random = operator, np.random.default_rng([seed, *operator.encode()])

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def size(self, least=1, most=5):
        return int(self.random.integers(least, most + 1))

    def shape(self, least_rank=1, most_rank=4):
        return [self.size() for _ in range(self.size(least_rank, most_rank))]

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.random.standard_normal(shape) * scale, np.float32)

    def integers(self, least, most, *shape, dtype=np.int32):
        return np.asarray(self.random.integers(least, most + 1, shape), dtype)

    def codes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def weight_codes(self, dtype, *shape):
        """Of 7 bits, since without VNNI ONNX Runtime's sums of two products saturate."""
        return self.codes(dtype, *shape) // dtype(2)

    def scale(self, *shape, around=0.02):
        return np.asarray(self.random.uniform(around / 2, around * 2, shape), np.float32)

    def trial(self, operands, attributes=None, outputs=1, specified=list):
        """None stands for an omitted operand or attribute."""
        has_symbols, feeds_all = self.chance(), self.chance(0.15)
        while operands[-1] is None:
            operands = operands[:-1]
        graph, inputs = onnx.GraphProto(name=self.operator), {}
        names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
        for name, operand in zip(names, operands):
            if not isinstance(operand, Fed) and name and not feeds_all:
                graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
            elif name:
                fed = operand if isinstance(operand, Fed) else Fed(np.asarray(operand))
                symbols = dict(enumerate(fed.symbols if has_symbols else ()))
                shape = [symbols.get(axis) or size for axis, size in enumerate(fed.array.shape)]
                element = helper.np_dtype_to_tensor_dtype(fed.array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, element, shape))
                inputs[name] = fed.array
        results = [f"y{i}" for i in range(outputs)]
        graph.node.append(
            helper.make_node(
                self.operator, names, results, "node", domain="com.microsoft", **attributes or {}
            )
        )
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return Trial(helper.make_model(graph, ir_version=10, opset_imports=opsets), inputs, specified)


def generates(*operators):
    def register(function):
        GENERATORS.update(dict.fromkeys(operators, function))
        return function

    return register


def batch_of(array):
    return Fed(array, ("batch",))


def sequences(array, length="length"):
    return Fed(array, ("batch", length))


# Fused operators


def window(d, axes, has_dilations=True):
    """Attributes that suit images of at least 5 positions an axis."""
    attributes = {"kernel_shape": [d.size(2, 3) for _ in range(axes)]}
    attributes["strides"] = d.maybe([d.size(1, 2) for _ in range(axes)])
    if d.chance(0.3):
        return attributes | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    attributes["pads"] = d.maybe([d.size(0, 1) for _ in range(2 * axes)])
    return attributes | {"dilations": d.maybe([d.size(1, 2) for _ in range(axes)], 0.5 * has_dilations)}


def convolution(d):
    """The attributes, and the shapes of the input and the weight."""
    axes, groups, depth = d.size(1, 3), d.size(1, 2), d.size()
    attributes = window(d, axes) | {"group": groups}
    image = [d.size(1, 2), groups * depth, *(d.size(5, 8) for _ in range(axes))]
    return attributes, image, [groups * d.size(), depth, *attributes["kernel_shape"]]


@generates("FusedConv")
def fused_conv(d):
    attributes, image, weight = convolution(d)
    activation, parameters = d.pick(
        *[(name, None) for name in (None, "Relu", "Tanh", "Sigmoid")],
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 1.5]),
        ("HardSigmoid", [0.3, 0.4]),
    )
    residual = None
    if d.chance():
        attributes = {"auto_pad": "SAME_UPPER", "group": attributes["group"]}
        residual = batch_of(d.normal(image[0], weight[0], *image[2:]))
    operands = [
        batch_of(d.normal(*image)),
        d.normal(*weight, scale=0.3),
        d.maybe(d.normal(weight[0])),
        residual,
    ]
    return d.trial(operands, attributes | {"activation": activation, "activation_params": parameters})


def matrix_shapes(d):
    """The attributes that transpose, the shapes of both operands, and that of the product."""
    rows, depth, columns, flip_a, flip_b = d.size(), d.size(1, 40), d.size(1, 20), d.size(0, 1), d.size(0, 1)
    a, b = [rows, depth][:: 1 - 2 * flip_a], [depth, columns][:: 1 - 2 * flip_b]
    return {"transA": flip_a, "transB": flip_b, "alpha": d.maybe(0.4)}, a, b, [rows, columns]


@generates("FusedGemm")
def fused_gemm(d):
    attributes, a, b, y = matrix_shapes(d)
    activation, parameters = d.pick(
        *[(name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")],
        *[(name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")],
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 0.7}),
    )
    attributes |= {f"activation_{name}": value for name, value in parameters.items()}
    operands = [Fed(d.normal(*a)), d.normal(*b, scale=0.3), d.maybe(d.normal(*y[d.size(0, 2) :]))]
    return d.trial(operands, attributes | {"activation": activation, "beta": d.maybe(2.0)})


@generates("FusedMatMul", "TransposeMatMul")
def fused_matmul(d):
    attributes, *matrices, _ = matrix_shapes(d)
    batch, operands = d.shape(0, 2), []
    for letter, (first, second) in zip("AB", matrices):
        is_moved = batch and d.operator == "FusedMatMul" and d.chance()
        attributes[f"transBatch{letter}"] = 1 if is_moved else None
        operands.append(Fed(d.normal(*([first, *batch] if is_moved else [*batch, first]), second)))
    return d.trial(operands, attributes)


@generates("GatedAdd")
def gated_add(d):
    shape = d.shape(2)
    return d.trial([batch_of(d.normal(*one)) for one in (shape, shape, [*shape[:-1], 1])])


@generates("GatedRMSNorm")
def gated_rms_norm(d):
    width = d.size(2, 20)
    x, gate = map(batch_of, d.normal(2, *d.shape(1, 2), d.size() * width))
    attributes = {"activation": d.pick(None, "silu", "swish", "sigmoid"), "epsilon": d.maybe(0.1)}
    return d.trial([x, d.normal(width), gate], attributes)


# Operators on codes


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


# Transformers


@generates("EmbedLayerNormalization", "QEmbedLayerNormalization")
def embed_layer_normalization(d):
    batch, length, width, has_segments = d.size(), d.size(), d.size(4, 40), d.chance()
    words, segments, mask = (sequences(d.integers(0, most, batch, length)) for most in (8, 1, 1))
    shapes = [(9, width), (7, width), (2, width) if has_segments else None, (width,), (width,)]
    ids, attributes = [words, segments if has_segments else None], {"epsilon": d.maybe(0.1)}
    if d.operator == "EmbedLayerNormalization":
        positions = d.pick(None, sequences(d.integers(0, 6, batch, length)), d.integers(0, 6, 1, length))
        operands = [*ids, *(shape and d.normal(*shape) for shape in shapes), d.maybe(mask), positions]
        return d.trial(operands, attributes, d.size(2, 3))
    codes, scales, zeros = zip(
        *((d.codes(np.uint8, *one), d.scale(), d.codes(np.uint8)) if one else [None] * 3 for one in shapes)
    )
    return d.trial([*ids, *codes, d.maybe(mask), *scales, *zeros], attributes, 2)


def padding_mask(d, batch, queries, keys, has_starts):
    """No sequence is all padding, since the mask would then round every score."""
    kept = d.integers(0, keys - 1, batch)
    ends, starts = d.random.integers(kept + 1, keys + 1), d.random.integers(0, kept + 1)
    by_query = d.integers(-1, 2, batch, queries, keys)
    by_query[..., 0] = 1
    return d.pick(
        None,
        batch_of(np.int32(ends)),
        Fed(np.int32([*ends, *starts]), ("bounds",)) if has_starts else None,
        Fed(np.int32([*ends, *np.zeros(2 * batch + 2)]), ("bounds",)),
        sequences(by_query[:, 0].copy(), "keys"),
        Fed(by_query, ("batch", "length", "keys")),
    )


def score_options(d, heads, batch, queries, keys, may_be_causal=True):
    """The attributes, and the attention_bias."""
    attributes = {"num_heads": heads, "scale": d.maybe(0.3), "mask_filter_value": d.maybe(-2.0)}
    attributes["unidirectional"] = d.size(0, int(may_be_causal))
    return attributes, d.maybe(Fed(d.normal(d.pick(1, batch), d.pick(1, heads), queries, keys)))


@generates("Attention", "QAttention")
def attention(d):
    batch, length, heads, width, depth, held = (
        d.size(),
        d.size(),
        d.size(),
        d.size(),
        d.size(2, 20),
        d.size(0, 3),
    )
    past = Fed(d.normal(2, batch, heads, held, width), (None, "batch", None, "past")) if held else None
    attributes, bias = score_options(d, heads, batch, length, held + length)
    mask = padding_mask(d, batch, length, held + length, has_starts=not attributes["unidirectional"])
    widths, outputs = [heads * width] * 3, 2 if past else d.size(1, 2)
    if d.operator == "QAttention":
        x, x_scale, x_zero = quantized(d, np.uint8, [batch, length, depth])
        w, scale, zero = quantized_weight(d, [depth, sum(widths)], sum(widths))
        operands = [x, w, d.normal(sum(widths)), x_scale, scale / 20, mask, x_zero, d.maybe(zero), past]
        return d.trial(operands, attributes, outputs)
    if outputs == 1 and d.chance():
        attributes["qkv_hidden_sizes"] = widths = [*widths[:2], heads * d.size()]
    x, w = sequences(d.normal(batch, length, depth)), d.normal(depth, sum(widths), scale=0.3)
    return d.trial([x, w, d.normal(sum(widths)), mask, past, None if past else bias], attributes, outputs)


@generates("MultiHeadAttention")
def multi_head_attention(d):
    batch, length, heads, width = d.size(), d.size(), d.size(), d.size()
    kind = d.pick("self", "cached", "cross", "by head")
    added = length if kind in ("self", "cached") else d.size()
    held = d.size(0, 3) if kind == "cached" else 0
    value_width = d.size() if kind in ("self", "cross") else width
    attributes, bias = score_options(d, heads, batch, length, held + added, kind in ("self", "cached"))
    k, v = (
        Fed(d.normal(batch, heads, added, one), ("batch", None, "added"))
        if kind == "by head"
        else sequences(d.normal(batch, added, heads * one), "added")
        for one in (width, value_width)
    )
    operands = [sequences(d.normal(batch, length, heads * width)), k, v]
    operands.append(d.maybe(d.normal(heads * (2 * width + value_width))))
    operands += [padding_mask(d, batch, length, held + added, has_starts=False), bias]
    if kind == "cached":
        operands += [Fed(one, ("batch", None, "past")) for one in d.normal(2, batch, heads, held, width)]
    trial = d.trial(operands, attributes, d.pick(3, 4) if kind == "cached" else d.pick(1, 3, 4))
    if len(trial.model.graph.output) == 4:  # ONNX Runtime cannot infer the type of the scores.
        trial.model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return trial


def angle_tables(d, pairs):
    angles = d.normal(40, pairs, scale=3)
    return [np.cos(angles), np.sin(angles)]


@generates("RotaryEmbedding", "MRotaryEmbedding")
def rotary_embedding(d):
    batch, length, heads, pairs = d.size(), d.size(), d.size(), d.size(3, 8)
    width = 2 * pairs + d.pick(0, 4)
    x = d.pick(
        sequences(d.normal(batch, length, heads * width)), batch_of(d.normal(batch, heads, length, width))
    )
    attributes = {"num_heads": heads, "interleaved": d.size(0, 1), "is_packed_batching": d.maybe(1, 0.2)}
    attributes["rotary_embedding_dim"] = 2 * pairs if width > 2 * pairs else None
    positions = Fed(d.integers(0, 39, 3, batch, length, dtype=np.int64), (None, "batch"))
    if d.operator == "RotaryEmbedding":
        positions = d.pick(batch_of(positions.array[0]), Fed(np.int64([d.size()])))
    else:
        later = [d.size(0, pairs // 3), d.size(0, pairs // 3)]
        attributes |= {"mrope_section": [pairs - sum(later), *later], "mrope_layout": d.size(0, 1)}
        attributes["scale"] = d.maybe(1.5)
    return d.trial([x, positions, *angle_tables(d, pairs)], attributes)


@generates("GroupQueryAttention")
def group_query_attention(d):
    kv_heads, width, step = d.size(1, 3), 32, d.pick("prompt", "decode", "chunk", "padded chunks", "shared")
    heads, added = kv_heads * d.size(1, 3), 1 if step == "decode" else d.size(2, 6)
    batch = 1 if step in ("chunk", "shared") else d.size(1, 3)
    before = d.integers(*((0, 0) if step == "prompt" else (1, 12)), batch)
    total = int(before.max()) + added
    is_causal = step == "padded chunks" or d.chance(0.85)
    local = d.maybe(d.size(), 0.5 * is_causal)
    slides = bool(local) and step != "shared" and d.chance()
    is_padded = step == "padded chunks" or (step == "prompt" and not slides)
    counts = d.integers(1 if is_padded else added, added, batch)
    lengths = before + counts
    held = local + d.size(0, 3) if slides else total if step == "shared" else int(before.max()) + d.pick(0, 9)
    bits = d.pick(None, None, None, 4, 8)
    attributes = {"num_heads": heads, "kv_num_heads": kv_heads, "causal": int(is_causal)}
    attributes |= {
        "local_window_size": local,
        "sliding_window_cache": int(slides),
        "kv_cache_bit_width": bits,
    }
    attributes |= {"scale": d.maybe(0.3), "softcap": d.maybe(2.0, 0.3), "smooth_softmax": d.maybe(1, 0.2)}
    attributes |= {"do_rotary": d.size(0, 1), "rotary_interleaved": d.size(0, 1)}
    attributes["qk_output"] = d.maybe(d.size(1, 2), 0 if slides or bits else 0.3)

    if step != "shared" and d.chance(0.3):
        operands = [sequences(d.normal(batch, added, (heads + 2 * kv_heads) * width)), None, None]
    else:
        fresh = d.normal(2, batch, 0 if step == "shared" else added, kv_heads * width)
        operands = [sequences(d.normal(batch, added, heads * width))]
        operands += map(batch_of if step == "shared" else sequences, fresh)
    cache = [2, batch, kv_heads, held, width // 2 if bits == 4 else width]
    caches = d.codes(np.uint8 if bits == 4 else np.int8, *cache) if bits else d.normal(*cache)
    operands += [Fed(one, ("batch", None, "past")) for one in caches]
    operands += [batch_of(lengths - 1), Fed(np.array(total, np.int32))]
    positions = d.maybe(sequences(d.integers(0, 30, batch, added, dtype=np.int64)))
    operands += [*angle_tables(d, d.pick(8, 16)), positions] if attributes["do_rotary"] else [None] * 3
    bias = Fed(d.normal(d.pick(1, batch), d.pick(1, heads), added, total), (None, None, "length", "total"))
    operands += [d.maybe(bias, 0 if slides else 0.4), d.maybe(d.normal(heads), 0.4)]
    scales = [None, None]
    if bits:
        kind, shape = d.pick(("PER_TENSOR", [1]), ("PER_CHANNEL", [1, kv_heads, 1, width]))
        attributes |= {"k_quant_type": kind, "v_quant_type": kind}
        scales = list(d.scale(2, *shape, around=0.3 if bits == 4 else 0.02))
    operands += [*scales, None, None, batch_of(counts) if step == "padded chunks" else None]

    resident = lengths
    if slides:
        stride = held - local + 1
        resident = lengths - -(-np.maximum(lengths - held, 0) // stride) * stride

    def specified(outputs):
        y, *others = outputs
        for i in range(batch):
            yield y[i, : counts[i]]
            yield from (cache[i, :, : resident[i]] for cache in others[:2])
            yield from (scores[i, :, : counts[i]] for scores in others[2:])

    return d.trial(operands, attributes, 4 if attributes["qk_output"] else 3, specified=specified)


@generates("CausalConvWithState")
def causal_conv(d):
    batch, channels, taps = d.size(), d.size(), d.size(2, 4)
    operands = [
        Fed(d.normal(batch, channels, d.size()), ("batch", None, "length")),
        d.normal(channels, 1, taps),
    ]
    operands += [d.maybe(d.normal(channels)), d.maybe(batch_of(d.normal(batch, channels, taps - 1)))]
    return d.trial(operands, {"activation": d.pick(None, "silu", "swish"), "ndim": d.maybe(1)}, 2)


@generates("LinearAttention")
def linear_attention(d):
    batch, length, keys, values, heads = d.size(), d.size(), d.size(), d.size(), d.pick(1, 2, 4)
    query_heads, key_heads = d.pick((heads, heads), (2 * heads, heads), (1, 1), (-(-heads // 2),) * 2)
    rule = d.pick("linear", "gated", "delta", "gated_delta")
    widths = query_heads * keys, key_heads * keys, heads * values
    operands = [sequences(d.normal(batch, length, width, scale=0.5)) for width in widths]
    operands.append(d.maybe(batch_of(d.normal(batch, heads, keys, values))))
    decay = sequences(-d.scale(batch, length, d.pick(heads, heads * keys), around=0.3))
    beta = sequences(d.scale(batch, length, d.pick(1, heads), around=0.4))
    operands += [decay if "gated" in rule else None, beta if "delta" in rule else None]
    attributes = {
        "q_num_heads": query_heads,
        "kv_num_heads": heads,
        "update_rule": rule,
        "scale": d.maybe(0.3),
    }
    return d.trial(operands, attributes, 2)


@generates("LinearAttentionGate")
def linear_attention_gate(d):
    shape, outputs = d.shape(3, 3), d.size(1, 2)
    rates = sequences(d.normal(*shape)) if outputs == 2 else None
    return d.trial(
        [sequences(d.normal(*shape)), d.normal(shape[2]), d.normal(shape[2]), rates], None, outputs
    )


@generates("MoE", "QMoE")
def mixture_of_experts(d):
    experts, width, inner, tokens = d.size(1, 6), d.pick(32, 64), d.pick(32, 96), d.shape(1, 2)
    activation = d.pick("identity", "relu", "gelu", "silu", "swiglu", "swiglu")
    attributes = {
        "k": d.size(1, experts),
        "activation_type": activation,
        "normalize_routing_weights": d.size(0, 1),
    }
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": 1, "activation_alpha": d.maybe(1.7), "activation_beta": d.maybe(1.0)}
        attributes["swiglu_limit"] = d.maybe(0.7)
    logits = np.round(d.normal(int(np.prod(tokens)), experts) * 2)  # With ties.
    operands = [batch_of(d.normal(*tokens, width)), Fed(logits, ("tokens",))]
    shapes = [(experts, inner * (2 if activation == "swiglu" else 1), width), (experts, width, inner)]
    if d.operator == "MoE":
        for shape in shapes:
            operands += [d.normal(*shape, scale=0.2), d.maybe(d.normal(*shape[:2]))]
        return d.trial(operands, attributes)

    # ONNX Runtime rounds the activations for 8 bits in blocks.
    bits, block = d.pick((2, None), (2, 32), (4, None), (4, 16), (4, 32), (8, None))
    has_zero_points, zero_points, shares = d.chance(), [], d.maybe(Fed(d.scale(*logits.shape), ("tokens",)))
    for *rows, depth in shapes:
        blocks = [*rows, depth // block] if block else rows
        operands += [d.codes(np.uint8, *rows, depth * bits // 8), d.scale(*blocks, around=0.5 / 2**bits)]
        operands.append(d.maybe(d.normal(*rows)))
        zero_points.append(pack(d.integers(0, 2**bits - 1, *blocks), bits) if has_zero_points else None)
    if not shares:  # Its kernel for the CPU then normalizes, whatever the attribute says.
        attributes["normalize_routing_weights"] = 1
    operands += [None] * 3 + [*zero_points, None, shares]
    return d.trial(operands, attributes | {"expert_weight_bits": bits, "block_size": block})


def generate(operator, seed):
    return GENERATORS[operator](Draw(operator, seed))


def assert_agrees(trial, **options):
    """A float that is rounded to a code may end up one off, but only rarely."""
    model, settings = trial.model.SerializeToString(), onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model, settings).run(None, trial.inputs)
    actual = list(tilefuse.Session(tilefuse.compile(model, **options), threads=1).run(trial.inputs).values())
    assert [(one.dtype, one.shape) for one in actual] == [(one.dtype, one.shape) for one in expected]
    for one, other in zip(trial.specified(actual), trial.specified(expected), strict=True):
        if other.dtype.kind == "f":
            largest = np.abs(other[np.abs(other) < 1e30]).max(initial=0.1)
            np.testing.assert_allclose(one, other, rtol=0, atol=1e-5 * largest)
        elif other.itemsize < 4:
            errors = np.abs(one.astype(int) - other)
            assert errors.max(initial=0) <= 1 and errors.sum() <= 1 + errors.size / 100, errors
        else:
            np.testing.assert_array_equal(one, other)


def failures(operator, seeds):
    for seed in seeds:
        trial = generate(operator, seed)
        try:
            assert_agrees(trial, fuse=seed % 4 != 3)
        except Exception as error:
            yield f"{operator}, seed {seed}: {error}\n{summary_of(trial.model.graph)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("operators", nargs="*", help="by default all")
    arguments = parser.parse_args()
    seeds, operators = (
        range(arguments.first, arguments.first + arguments.count),
        arguments.operators or GENERATORS,
    )
    found = [failure for operator in operators for failure in failures(operator, seeds)]
    print(*found, f"{len(found)} of {len(seeds) * len(operators)} failed", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
