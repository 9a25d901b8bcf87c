"""Tiny decoders with random masks and positions. Each must page to the unpaged plan's tokens, or be refused.

The context is so short that every step can be run, which shows whether the model could have been paged.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import tilefuse
from onnx import TensorProto, helper, numpy_helper

CONTEXT, VOCABULARY, HEADS, WIDTH = 20, 30, 2, 8
STEPS = [(past, end - past) for past, end in itertools.combinations(range(CONTEXT + 1), 2)]
CACHES = ["past_key", "past_value"]
ONE_THREAD = SimpleNamespace(intra_op_num_threads=1)


class Graph:
    """`g.Add(x, 1)` adds a node. An operand that is no name becomes a constant."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def name_of(self, operand):
        if isinstance(operand, str):
            return operand
        self.constants.append(numpy_helper.from_array(np.asarray(operand), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add(*operands, **attributes):
            name = f"n{len(self.nodes)}"
            self.nodes.append(
                helper.make_node(op, list(map(self.name_of, operands)), [name], name, **attributes)
            )
            return name

        return add

    def model(self, **outputs):
        declare = helper.make_tensor_value_info
        inputs = [
            declare(name, TensorProto.INT64, ["batch", "new"]) for name in ("input_ids", "position_ids")
        ]
        inputs.append(declare("attention_mask", TensorProto.INT64, ["batch", "total"]))
        inputs += [declare(name, TensorProto.FLOAT, ["batch", HEADS, "past", WIDTH]) for name in CACHES]
        nodes = [*self.nodes, *(helper.make_node("Identity", [x], [name]) for name, x in outputs.items())]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "decoder", inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


class RandomDecoder:
    def __init__(self, seed):
        self.random, self.g = np.random.default_rng(seed), Graph()
        g = self.g
        self.count, self.past = g.Gather(g.Shape("input_ids"), 1), g.Gather(g.Shape("past_key"), 2)
        self.total = g.Add(self.past, self.count)
        self.square = g.Concat(g.Unsqueeze(self.count, [0]), g.Unsqueeze(self.total, [0]), axis=0)
        seen, positions = g.Expand(self.mask(), self.square), self.positions()
        self.mask_and_positions = g.model(seen=seen, positions=positions)
        self.model = g.model(**self.layer(seen, positions))

    def one_of(self, *makers):
        return makers[self.random.integers(len(makers))]()

    def number(self, low=0, high=CONTEXT + 4):
        return int(self.random.integers(low, high))

    def blemished(self, table):
        """One time in three, one element is changed."""
        if self.number(0, 3) == 0:
            index = tuple(self.number(0, size) for size in table.shape)
            table[index] = ~table[index] if table.dtype == bool else self.number(0, CONTEXT)
        return table

    def keys(self):
        g = self.g
        return self.one_of(
            lambda: g.Range(0, self.total, 1),
            lambda: g.Squeeze(g.Sub(g.CumSum("attention_mask", 1), 1), [0]),
            lambda: g.Slice(np.arange(CONTEXT + 2), [0], g.Unsqueeze(self.total, [0])),
        )

    def places(self):
        """The new tokens' true positions."""
        g = self.g
        return self.one_of(
            lambda: g.Squeeze("position_ids", [0]),
            lambda: g.Range(self.past, self.total, 1),
            lambda: g.Slice(self.keys(), g.Unsqueeze(g.Neg(self.count), [0]), [2**62]),
            lambda: g.Add(g.Range(g.Neg(self.count), 0, 1), g.ReduceSum("attention_mask", keepdims=0)),
            lambda: g.Sub(g.ReduceMax(self.keys()), g.Range(g.Sub(self.count, 1), -1, -1)),
        )

    def queries(self):
        return self.g.Unsqueeze(self.places(), [1])

    def integer(self, leaves, depth):
        g = self.g
        if depth == 0:
            return self.one_of(*leaves, *leaves, lambda: self.past, lambda: self.count, lambda: self.total)

        def x():
            return self.integer(leaves, self.number(0, depth))

        return self.one_of(
            x,
            lambda: g.Add(x(), x()),
            lambda: g.Sub(x(), x()),
            lambda: g.Mul(x(), x()),
            lambda: g.Mul(x(), self.number(-3, 4)),
            lambda: g.Div(x(), self.number(1, 9)),
            lambda: g.Mod(x(), self.number(1, 9), fmod=self.number(0, 2)),
            lambda: g.Min(x(), self.number()),
            lambda: g.Max(x(), x()),
            lambda: g.Abs(x()),
            lambda: g.Cast(g.Cast(g.Mul(x(), 9), to=TensorProto.INT8), to=TensorProto.INT64),
            lambda: g.Cast(g.Sqrt(g.Cast(g.Abs(x()), to=TensorProto.FLOAT)), to=TensorProto.INT64),
            lambda: g.Gather(self.random.integers(CONTEXT, size=5), g.Mod(x(), 5)),
            lambda: g.ReduceMin(x()),
            lambda: g.ArgMax(g.Min(self.keys(), self.number())),
            lambda: g.Cast(
                g.Neg(g.Mul(g.Cast(x(), to=TensorProto.FLOAT), np.float32(-2))), to=TensorProto.INT64
            ),
            lambda: g.ReduceSum(x()),
        )

    def exception(self, *leaves):
        """A condition that holds in few places, or none."""
        g = self.g

        def comparison():
            compare = self.one_of(lambda: g.Equal, lambda: g.Equal, lambda: g.Less, lambda: g.Greater)
            return compare(self.integer(leaves, 2), self.one_of(self.number, lambda: self.integer(leaves, 1)))

        condition = comparison()
        for _ in range(self.number(0, 3)):
            condition = g.And(condition, comparison())
        return condition

    def band(self, window):
        """Each query sees this many keys, up to its own."""
        g, distances = self.g, np.subtract.outer(*[np.arange(CONTEXT)] * 2)
        table = self.blemished((distances >= 0) & (distances < window))
        corner = g.Concat(g.Unsqueeze(self.past, [0]), [0], axis=0)
        ends = g.Expand(g.Unsqueeze(self.total, [0]), [2])

        def compared(kind):
            query, key = g.Cast(self.queries(), to=kind), g.Cast(self.keys(), to=kind)
            return g.And(g.LessOrEqual(key, query), g.Less(g.Sub(query, key), g.Cast(window, to=kind)))

        def between_fractions():
            distance = g.Cast(g.Sub(self.queries(), self.keys()), to=TensorProto.FLOAT)
            return g.And(
                g.Greater(distance, np.float32(-0.5)), g.LessOrEqual(distance, np.float32(window - 0.5))
            )

        def scattered():
            rows = g.Unsqueeze(g.Expand(g.Sub(self.queries(), self.past), self.square), [2])
            indices = g.Concat(rows, g.Unsqueeze(g.Expand(self.keys(), self.square), [2]), axis=2)
            updates = g.Expand(compared(TensorProto.INT64), self.square)
            return g.ScatterND(g.Expand(True, self.square), indices, updates)

        return self.one_of(
            lambda: compared(TensorProto.INT64),
            lambda: compared(TensorProto.FLOAT),
            lambda: g.Slice(table, corner, ends),
            lambda: g.Gather(g.Gather(table, self.places()), self.keys(), axis=1),
            lambda: g.Gather(table.ravel(), g.Add(g.Mul(self.queries(), CONTEXT), self.keys())),
            lambda: g.Trilu(
                g.Trilu(g.Expand(True, self.square), self.past, upper=0), g.Sub(self.past, window - 1)
            ),
            between_fractions,
            scattered,
        )

    def mask(self):
        g, band = self.g, self.band(self.one_of(lambda: CONTEXT, lambda: self.number(1)))
        return self.one_of(
            lambda: band,
            lambda: g.Or(band, self.exception(self.queries, self.keys)),
            lambda: g.And(band, g.Not(self.exception(self.queries, self.keys))),
            lambda: g.Xor(band, self.exception(self.queries, self.keys)),
        )

    def positions(self):
        g = self.g
        return self.one_of(
            self.places,
            self.places,
            lambda: g.Gather(self.blemished(np.arange(CONTEXT)), self.places()),
            lambda: g.Gather(self.random.integers(CONTEXT, size=CONTEXT), self.places()),
            lambda: g.Where(self.exception(self.places), self.number(0, CONTEXT), self.places()),
        )

    def layer(self, seen, positions):
        g, hidden = self.g, HEADS * WIDTH

        def normal(*shape, gain=1.0):
            return np.float32(gain * self.random.standard_normal(shape))

        x = g.Add(
            g.Gather(normal(VOCABULARY, hidden), "input_ids"), g.Gather(normal(CONTEXT, hidden), positions)
        )
        # Whatever the positions are made into, this table ends the context.
        x = g.Add(x, g.Gather(normal(CONTEXT, hidden), "position_ids"))
        q, k, v = (
            g.Transpose(
                g.Reshape(g.MatMul(x, normal(hidden, hidden, gain=0.1)), [0, 0, HEADS, WIDTH]),
                perm=[0, 2, 1, 3],
            )
            for _ in range(3)
        )
        k, v = g.Concat("past_key", k, axis=2), g.Concat("past_value", v, axis=2)
        products = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
        shut = np.float32(self.random.choice([-np.inf, np.finfo(np.float32).min, -1e9]))
        scores = self.one_of(
            lambda: g.Where(seen, products, shut),
            lambda: g.Add(products, g.Where(seen, np.float32(0), shut)),
        )
        mixed = g.Reshape(g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[0, 2, 1, 3]), [0, 0, hidden])
        return {"logits": g.MatMul(mixed, normal(hidden, VOCABULARY)), "present_key": k, "present_value": v}


def feed_of(tokens, caches):
    past = caches[0].shape[2]
    return dict(zip(CACHES, caches)) | {
        "input_ids": np.int64([tokens]),
        "position_ids": past + np.arange(len(tokens))[None],
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
    }


def empty_caches(length=0):
    return [np.zeros((1, HEADS, length, WIDTH), np.float32)] * 2


def is_regular(decoder):
    """Whether, in every step, the mask is one band and each token's position depends on its place alone."""
    session = tilefuse.InferenceSession(decoder.mask_and_positions, ONE_THREAD)
    whole, all_positions = session.run(None, feed_of([0] * CONTEXT, empty_caches()))
    distances = np.subtract.outer(*[np.arange(CONTEXT)] * 2)
    band = (distances >= 0) & (distances < max(whole[-1].sum(), 1))
    for past, count in STEPS:
        seen, positions = session.run(None, feed_of([0] * count, empty_caches(past)))
        new = slice(past, past + count)
        if (seen != band[new, : new.stop]).any() or (positions != all_positions[new]).any():
            return False
    return True


def assert_same_tokens(decoder, plan):
    """The unpaged plan takes each prompt whole, and then one token at a time."""
    prompts = [decoder.random.integers(VOCABULARY, size=size).tolist() for size in (1, decoder.number(2, 15))]
    generator = tilefuse.Generator(plan, threads=1, prompt_chunk=decoder.number(1, 9))
    session = tilefuse.InferenceSession(decoder.model, ONE_THREAD)
    for step in prompts:
        [result] = generator.generate([step], max_new_tokens=CONTEXT - len(step))
        assert len(step) + len(result.tokens) == CONTEXT
        caches = empty_caches()
        for token in result.tokens:
            logits, *caches = session.run(None, feed_of(step, caches))
            assert logits[0, -1, token] > logits[0, -1].max() - 1e-4
            step = [token]


def trial(seed):
    """Gives whether the decoder is regular, and whether it was paged."""
    decoder = RandomDecoder(seed)
    regular = is_regular(decoder)
    plan = tilefuse.compile(decoder.model, paged_kv=True)
    if plan.unpaged_reason:
        assert "node" in plan.unpaged_reason, f"seed {seed}: {plan.unpaged_reason}"
        return regular, False
    assert regular, f"seed {seed} was paged, but has a step that differs"
    assert_same_tokens(decoder, plan)
    return True, True


def check(seeds):
    """Both outcomes must be common, and nearly all that could be paged must be."""
    regular, paged = np.sum([trial(seed) for seed in seeds], axis=0)
    assert 0.25 * len(seeds) < regular < 0.75 * len(seeds)
    assert paged >= 0.95 * regular, f"{paged} of {regular}"
