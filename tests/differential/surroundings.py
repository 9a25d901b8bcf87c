"""What a pattern's operands come from, and what becomes of its inner values and its result."""

import ml_dtypes
import numpy as np

from tests.differential.builder import ONE, Axis


def operand(g, shape, scale=1.0):
    """A value that only a run can tell, perhaps behind a view or a function."""
    shape = tuple(shape)
    form = g.pick("plain", "plain", "transposed", "sliced", "function") if shape else "plain"
    if form == "transposed":
        order = [int(axis) for axis in g.random.permutation(len(shape))]
        return g.transpose(g.input([shape[order.index(axis)] for axis in range(len(shape))], scale), order)
    axis = g.pick(*range(len(shape))) if shape else None
    if form == "sliced" and not shape[axis].symbol:
        start, step = g.pick(0, 1, 3), g.pick(1, 1, 2)
        wider = [*shape[:axis], Axis(start + shape[axis].size * step + 1), *shape[axis + 1 :]]
        return g.slice(g.input(wider, scale), axis, start, shape[axis], step)
    x = g.input(shape, scale)
    return g.apply(g.pick("Neg", "Tanh", "Abs"), x) if form == "function" else x


def weight(g, shape, scale=1.0):
    """A constant where its shape allows, more often than not."""
    is_constant = g.chance(0.7) and not any(axis.symbol for axis in shape)
    return g.constant(g.normal(shape, scale)) if is_constant else operand(g, shape, scale)


def side(g, whole):
    """Any operand that broadcasts to a shape: along its rows, its columns, both or neither."""
    kept = whole[g.pick(*range(len(whole) + 1)) :]
    return weight(g, [axis if g.chance(0.6) else ONE for axis in kept])


def leak(g, *inner):
    """Now and then, makes one of the values an output, or gives it a second reader. Gives that value."""
    if not g.chance(0.25):
        return None
    value = g.pick(*inner)
    g.output(value if g.chance(0.5) else g.apply("Atan", value))
    return value


def rounded(g, x):
    """Through a type that loses bits, and back."""
    return g.cast(g.cast(x, ml_dtypes.bfloat16 if g.dtype == np.float16 else np.float16), g.dtype)


def afterwards(g, x):
    form = g.pick("nothing", "nothing", "transposed", "function", "side", "rounded", "reduced", "both")
    if form == "transposed":
        return g.transpose(x, [int(axis) for axis in g.random.permutation(x.rank)])
    if form == "reduced" and 0 not in x.sizes:
        return g.mean(x, g.pick(*range(x.rank)))
    if form == "both":
        g.output(x)
    if form in ("function", "both"):
        return g.apply(g.pick("Neg", "Tanh", "Relu", "Abs"), x)
    if form == "side":
        return g.apply(g.pick("Add", "Sub", "Mul"), x, side(g, x.shape))
    return rounded(g, x) if form == "rounded" else x
