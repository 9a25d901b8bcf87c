"""The blocks that work on each token alone: an MLP, or a mixture of experts."""

from __future__ import annotations

from dataclasses import replace

from tilefuse.checkpoints._blocks import Experts, Mlp
from tilefuse.checkpoints._layers import Layers
from tilefuse.checkpoints._weights import Linear, Matrix


def _gated(g: Layers, block: Mlp, name: str, gate: str, up: str) -> str:
    return g.node("Mul", f"{name}.gated", g.activate(block.activation, gate, name), up)


def mlp(g: Layers, block: Mlp, name: str, x: str) -> str:
    width, names = g.decoder.width, block.projections
    if block.is_fused:
        gate, up = g.split(
            g.linear(f"{name}.gate_up_proj", x, 2 * block.width, width), block.width, block.width
        )
    else:
        gate, up = (g.linear(f"{name}.{part}", x, block.width, width, block.has_bias) for part in names[:2])
    return g.linear(
        f"{name}.{names.down}", _gated(g, block, name, gate, up), width, block.width, block.has_bias
    )


def _route(g: Layers, block: Experts, name: str, x: str) -> tuple[str, str]:
    """Each token's shares and choices of experts, as [batch, tokens, chosen]."""
    scores = g.linear(f"{name}.{block.router}", x, block.count, g.decoder.width, block.expert.has_bias)
    choices = f"{name}.choices"
    # A softmax of the chosen scores is the same as their shares of the whole softmax, normalized.
    if block.is_normalized:
        return g.op("Softmax", g.op("TopK", scores, [block.chosen], more=[choices])), choices
    return g.op("TopK", g.op("Softmax", scores), [block.chosen], more=[choices]), choices


def _clamped_swiglu(g: Layers, gate: str, up: str, alpha: float, limit: float) -> str:
    gate, up = g.op("Min", gate, limit), g.op("Clip", up, -limit, limit)
    return g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", g.scaled(gate, alpha))), g.op("Add", up, 1.0))


def experts(g: Layers, block: Experts, name: str, x: str) -> str:
    """Inside, a token has a row for each of its experts: [batch, tokens, chosen, 1, width]."""
    width, expert, inner = g.decoder.width, block.expert, block.expert.width
    shares, choices = _route(g, block, name, x)

    def each(part: str, outputs: int, inputs: int) -> Linear:
        modules = [f"{name}.experts.{number}.{part}" for number in range(block.count)]
        return Linear(g.weights, modules, outputs, inputs, block.count)

    def fused(part: str, outputs: int, inputs: int) -> Linear:
        linear = Linear(g.weights, [f"{name}.experts.{part}"], outputs, inputs, block.count, is_fused=True)
        return replace(linear, is_by_output=block.clamp is None)

    def stack_of(linear: Linear) -> Matrix:
        matrix = g.matrix(linear)
        return replace(matrix, value=linear.operand(matrix), is_by_output=False)

    def multiply(part: str, x: str, stack: Matrix) -> str:
        if stack.order is not None:
            orders = g.op("Gather", stack.order[:, None], choices)
            x = g.op("GatherElements", g.op("Expand", x, g.op("Shape", orders)), orders, axis=-1)
        y = g.node("MatMul", f"{name}.{part}", x, g.op("Gather", stack.value, choices, axis=0))
        return y if stack.factors is None else g.op("Mul", y, g.op("Gather", stack.factors, choices))

    def halves(both: str) -> list[str]:
        if block.clamp:
            return [g.slice(both, start, 2 * inner, 2) for start in (0, 1)]
        return g.split(both, inner, inner)

    gate_up = fused("gate_up_proj", 2 * inner, width)
    if block.clamp or "weight" in gate_up:
        both, down = stack_of(gate_up), fused("down_proj", width, inner)
        stacks = [replace(both, value=half) for half in halves(both.value)]
    else:
        stacks = [stack_of(each(part, inner, width)) for part in expert.projections[:2]]
        down = each(expert.projections.down, width, inner)

    rows = g.reshape(x, 0, 0, 1, 1, width)
    gate, up = (multiply(part, rows, stack) for part, stack in zip(("gate_proj", "up_proj"), stacks))
    if expert.has_bias:
        biases = halves(g.to_float(gate_up.link("bias", (2 * inner,), view=(1, 2 * inner))))
        gate, up = (
            g.op("Add", y, g.op("Gather", bias, choices, axis=0)) for y, bias in zip((gate, up), biases)
        )
    hidden = _clamped_swiglu(g, gate, up, *block.clamp) if block.clamp else _gated(g, expert, name, gate, up)
    results = g.reshape(multiply("down_proj", hidden, stack_of(down)), 0, 0, block.chosen, width)

    shares = g.reshape(shares, 0, 0, 1, block.chosen)
    y = g.node("MatMul", f"{name}.sum", shares, results)
    if expert.has_bias:
        chosen = g.op("Gather", g.to_float(down.link("bias", (width,))), choices, axis=0)
        y = g.op("Add", y, g.op("MatMul", shares, chosen))
    y = g.reshape(y, 0, 0, width)
    if not block.shared:
        return y
    share = g.op("Sigmoid", g.linear(f"{name}.shared_expert_gate", x, 1, width))
    return g.op("Add", y, g.op("Mul", mlp(g, block.shared, f"{name}.{block.shared.name}", x), share))
