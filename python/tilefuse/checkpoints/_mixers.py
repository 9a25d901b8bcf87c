"""The blocks that mix tokens, in ONNX Runtime's operators. Activations are [batch, tokens, width]."""

from __future__ import annotations

import numpy as np

from tilefuse.checkpoints._blocks import Attention, GatedDeltaNet, ShortConvolution
from tilefuse.checkpoints._graph import ACTIVATIONS, MICROSOFT, Operand
from tilefuse.checkpoints._layers import Layers
from tilefuse.checkpoints._safetensors import Array

L2_EPSILON = 1e-6


def attention(g: Layers, block: Attention, name: str, x: str, layer: int) -> str:
    size, width = block.head_size, g.decoder.width
    queries, keys = block.heads * size, block.kv_heads * size
    if block.is_fused:
        q, k, v = g.linear(f"{name}.qkv_proj", x, queries + 2 * keys, width), "", ""
    else:
        widths = 2 * queries if block.is_gated else queries, keys, keys
        q, k, v = g.qkv(name, x, widths, block.has_qkv_bias, may_pack=not block.norms and not block.is_gated)
    if block.is_gated:
        halves = g.split(g.reshape(q, 0, 0, block.heads, 2 * size), size, size)
        q, gate = (g.reshape(half, 0, 0, queries) for half in halves)

    def normalized(norm: str, x: str, heads: int) -> str:
        if block.norms_span_heads:
            return g.norm(f"{name}.{norm}", x, heads * size)
        return g.reshape(g.norm(f"{name}.{norm}", g.reshape(x, 0, 0, heads, size), size), 0, 0, heads * size)

    if block.norms:
        q, k = map(normalized, block.norms, (q, k), (block.heads, block.kv_heads))
    pasts, presents = zip(*(g.state(layer, kind, block.kv_heads, None, size) for kind in ("key", "value")))
    rotation = g.rotation(block.rotary) if block.rotary else ["", "", ""]
    sinks: Operand = g.small(f"{name}.sinks", block.heads) if block.has_sinks else ""
    y = g.node(
        "GroupQueryAttention",
        name,
        *(q, k, v, *pasts, *g.lengths, *rotation, ""),
        sinks,
        more=presents,
        domain=MICROSOFT,
        num_heads=block.heads,
        kv_num_heads=block.kv_heads,
        scale=block.scale,
        # One that covers the context hides nothing.
        local_window_size=block.window if block.window and block.window < g.decoder.positions else -1,
        softcap=block.softcap,
        do_rotary=int(block.rotary is not None),
    )
    if block.is_gated:
        y = g.op("Mul", y, g.op("Sigmoid", gate))
    return g.linear(f"{name}.{block.output}", y, width, queries, block.has_output_bias)


def _convolve(g: Layers, name: str, x: str, layer: int, weight: Array, bias: Operand, activation: str) -> str:
    channels, _, taps = weight.shape
    past, present = g.state(layer, "conv_state", channels, taps - 1)
    inputs = g.transpose(x, 0, 2, 1), g.constant(f"{name}.weight", weight), bias, past
    y = g.node("CausalConvWithState", name, *inputs, more=[present], domain=MICROSOFT, activation=activation)
    return g.transpose(y, 0, 2, 1)


def short_convolution(g: Layers, block: ShortConvolution, name: str, x: str, layer: int) -> str:
    width = g.decoder.width
    projected = g.linear(f"{name}.in_proj", x, 3 * width, width, block.has_bias)
    before, after, x = g.split(projected, width, width, width)
    weight = g.small(f"{name}.conv.weight", width, 1, block.taps)
    bias: Operand = g.small(f"{name}.conv.bias", width) if block.has_bias else ""
    y = _convolve(g, f"{name}.conv", g.op("Mul", before, x), layer, weight, bias, "none")
    return g.linear(f"{name}.out_proj", g.op("Mul", after, y), width, width, block.has_bias)


def gated_delta_net(g: Layers, block: GatedDeltaNet, name: str, x: str, layer: int) -> str:
    heads, width = block.value_heads, g.decoder.width
    keys, values = block.key_heads * block.key_size, heads * block.value_size
    channels = 2 * keys + values
    # A fused projection holds its parts key head by key head. The channels stay in that order.
    groups = block.key_heads if block.is_fused else 1

    def parts(x: str, *widths: int) -> list[str]:
        grouped = g.reshape(x, 0, 0, groups, sum(widths) // groups)
        pieces = g.split(grouped, *(one // groups for one in widths))
        return [g.reshape(piece, 0, 0, one) for piece, one in zip(pieces, widths)]

    def project(**widths: int) -> list[str]:
        if not block.is_fused:
            return [g.linear(f"{name}.in_proj_{part}", x, one, width) for part, one in widths.items()]
        fused = g.linear(f"{name}.in_proj_{''.join(widths)}", x, sum(widths.values()), width)
        return parts(fused, *widths.values())

    def unit_length(part: str, x: str) -> str:
        size = block.key_size
        by_head, weight = g.reshape(x, 0, 0, block.key_heads, size), np.full(size, size**-0.5, np.float32)
        return g.reshape(g.normalize(f"{name}.{part}_norm", by_head, weight, L2_EPSILON / size), 0, 0, keys)

    (qkv, gate), (rate, step) = project(qkv=channels, z=values), project(b=heads, a=heads)
    filters = np.split(g.small(f"{name}.conv1d.weight", channels, 1, block.taps), [keys, 2 * keys])
    weight = np.hstack([one.reshape(groups, -1, block.taps) for one in filters]).reshape(channels, 1, -1)
    is_silu = ACTIVATIONS[block.activation][0] == "Silu"
    qkv = _convolve(g, f"{name}.conv1d", qkv, layer, weight, "", "silu" if is_silu else "none")
    q, k, v = parts(
        qkv if is_silu else g.activate(block.activation, qkv, f"{name}.conv1d"), keys, keys, values
    )

    step = g.op("Softplus", g.op("Add", step, g.small(f"{name}.dt_bias", heads)))
    decay = g.op("Mul", step, -np.exp(g.small(f"{name}.A_log", heads)))
    past, present = g.state(layer, "recurrent_state", heads, block.key_size, block.value_size)
    y = g.node(
        "LinearAttention",
        name,
        *(unit_length("q", q), unit_length("k", k), v, past, decay, g.op("Sigmoid", rate)),
        more=[present],
        domain=MICROSOFT,
        q_num_heads=block.key_heads,
        kv_num_heads=heads,
        scale=block.key_size**-0.5,
        update_rule="gated_delta",
    )
    # Unlike the model's other norms, this one stores its weight without an offset.
    weight = g.small(f"{name}.norm.weight", block.value_size)
    y = g.normalize(f"{name}.norm", g.reshape(y, 0, 0, heads, block.value_size), weight, g.decoder.epsilon)
    y = g.op("Mul", g.reshape(y, 0, 0, values), g.activate("silu", gate, name))
    return g.linear(f"{name}.out_proj", y, width, values)
