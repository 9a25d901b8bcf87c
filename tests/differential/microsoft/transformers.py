"""Generators of the layers of transformers."""

import numpy as np
import onnx

from tests.command.codes import pack
from tests.differential.microsoft.draw import Fed, batch_of, generates, sequences
from tests.differential.microsoft.quantized import quantized, quantized_weight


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
