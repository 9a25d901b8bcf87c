"""RNN, GRU and LSTM against their equations, applied to one sequence and one time after another."""

import numpy as np
import pytest

from tests.command.operators import assert_close, symbolic

HIDDEN, DEPTH = 37, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rnn(x, r, b, _peepholes, states, functions):
    return [functions[0](x + r @ states[0] + b)]


def gru(x, r, b, _peepholes, states, functions, linear_before_reset=0):
    (f, g), h = functions, states[0]
    z, reset = np.split(f(x + r @ h + b)[: 2 * HIDDEN], 2)
    recalled = np.tile(reset, 3) * (r @ h + b) if linear_before_reset else r @ (reset * h) + b
    return [(1 - z) * g(x + recalled)[2 * HIDDEN :] + z * h]


def lstm(x, r, b, peepholes, states, functions, input_forget=0, clip=np.inf):
    (f, g, squash), (h, c), (pi, po, pf) = functions, states, np.split(peepholes, 3)
    i, o, forget, candidate = np.split(x + r @ h + b, 4)
    i = f((i + pi * c).clip(-clip, clip))
    forget = 1 - i if input_forget else f((forget + pf * c).clip(-clip, clip))
    c = forget * c + i * g(candidate.clip(-clip, clip))
    return [f((o + po * c).clip(-clip, clip)) * squash(c), c]


def operands(random, operator, directions, lengths):
    width, batch = GATES[operator] * HIDDEN, len(lengths)
    shapes = {
        "x": (max(lengths, default=2), batch, DEPTH),
        "w": (directions, width, DEPTH),
        "r": (directions, width, HIDDEN),
        "b": (directions, 2 * width),
        "h": (directions, batch, HIDDEN),
        "c": (directions, batch, HIDDEN),
        "p": (directions, 3 * HIDDEN),
    }
    tensors = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    return {**tensors, "n": np.int32(lengths)}


def unrolled(operator, t, backwards, functions, **options):
    """`backwards` and `functions` have an entry for each direction."""
    cell = {"RNN": rnn, "GRU": gru, "LSTM": lstm}[operator]
    y = np.zeros((len(t["x"]), *t["h"].shape), np.float32)
    last = np.zeros((2 if operator == "LSTM" else 1, *t["h"].shape), np.float32)
    for d, sequence in np.ndindex(t["h"].shape[:2]):
        states = [t["h"][d, sequence], t["c"][d, sequence]]
        own_bias, recurrent_bias = np.split(t["b"][d], 2)
        for time in range(t["n"][sequence])[:: -1 if backwards[d] else 1]:
            x = t["w"][d] @ t["x"][time, sequence] + own_bias
            states = cell(x, t["r"][d], recurrent_bias, t["p"][d], states, functions[d], **options)
            y[time, d, sequence], last[:, d, sequence] = states[0], states
    return [y, *last]


def layer(build, operator, tensors, attributes):
    more, outputs = (", c, p", "y yh yc") if operator == "LSTM" else ("", "y yh")
    nodes = f"{outputs.replace(' ', ', ')} = {operator}<{attributes}>(x, w, r, b, n, h{more})"
    return build(nodes, tensors, "x n h c", outputs, symbolic(tensors, "x n h c"))


USUAL = {"RNN": [np.tanh], "GRU": [sigmoid, np.tanh], "LSTM": [sigmoid, np.tanh, np.tanh]}


@pytest.mark.parametrize(("direction", "backwards"), [("reverse", [1]), ("bidirectional", [0, 1])])
@pytest.mark.parametrize(
    ("operator", "options"),
    [
        ("RNN", {}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1, "clip": 0.25}),
    ],
)
def test_sequences_of_several_lengths(build, random, operator, options, direction, backwards):
    tensors = operands(random, operator, len(backwards), [6, 0, 3])
    attributes = f'direction = "{direction}"' + "".join(
        f", {key} = {value}" for key, value in options.items()
    )
    expected = unrolled(operator, tensors, backwards, [USUAL[operator]] * 2, **options)
    assert_close(layer(build, operator, tensors, attributes).run(), expected)


@pytest.mark.parametrize("lengths", [[4, 2, 1], [0], []])
def test_the_batch_may_come_first(build, random, lengths):
    tensors = operands(random, "LSTM", 2, lengths)
    y, h, c = unrolled("LSTM", tensors, [0, 1], [USUAL["LSTM"]] * 2)
    tensors |= {name: tensors[name].swapaxes(0, 1) for name in "xhc"}
    model = layer(build, "LSTM", tensors, 'direction = "bidirectional", layout = 1')
    assert_close(model.run(), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_alphas_and_betas_go_to_the_activations_that_take_them(build, random):
    tensors = operands(random, "GRU", 2, [3, 2])
    attributes = """direction = "bidirectional",
        activations = ["Sigmoid", "LeakyRelu", "HardSigmoid", "ScaledTanh"],
                    activation_alpha = [0.1, 0.3, 2.0], activation_beta = [0.4, 0.5]"""
    functions = [
        [sigmoid, lambda x: np.maximum(x, 0.1 * x)],
        [lambda x: (0.3 * x + 0.4).clip(0, 1), lambda x: 2 * np.tanh(0.5 * x)],
    ]
    assert_close(layer(build, "GRU", tensors, attributes).run(), unrolled("GRU", tensors, [0, 1], functions))


@pytest.mark.parametrize(
    ("attributes", "length", "complaint"),
    [
        ('direction = "up"', 2, "direction cannot be 'up'"),
        ('direction = "bidirectional"', 2, "recurrence"),
        ('activations = ["Gelu"]', 2, "'Gelu' is not supported"),
        ("clip = -1.0", 2, "above 0"),
        ("layout = 0", 3, "out of range"),
    ],
)
def test_a_refusal(build, random, attributes, length, complaint):
    model = layer(build, "RNN", operands(random, "RNN", 1, [2]), attributes)
    assert complaint in model.refusal(n=np.int32([length]))
