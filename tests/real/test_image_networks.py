"""Random networks, with images large enough for layers to be inlined, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import tilefuse

from bench.zoo.layers import Network

ACTIVATIONS = ["", "Relu", "Relu6", "Silu", "HardSwish"]


def add_layer(net, x, pick):
    """One that keeps the image's size may be joined with its input."""
    channels, then = pick([1, 3, 8, 16, 24, 35, 64, 72]), pick(ACTIVATIONS)
    narrow = pick([width for width in (1, 1, 2, 4, 8) if x.channels % width == 0])

    def dense():
        return net.conv(x, channels, pick([1, 1, 3, 3, 5]), 1, then, dilation=pick([1, 1, 1, 2, 30]))

    layers = [
        dense,
        lambda: net.conv(x, channels, pick([1, 3]), 2, then),
        lambda: net.conv(
            x, x.channels, pick([3, 5, 7]), pick([1, 1, 2]), then, x.channels // narrow, pick([1, 1, 2])
        ),
        lambda: net.conv(
            net.conv(net.conv(x, 72, then=then), 72, 3, pick([1, 2]), then, 72), channels, then=""
        ),
        lambda: net.concat(x, dense()),
        lambda: net.apply("Add", x, net.conv(x, x.channels, 3, then=then)),
        lambda: net.apply("Mul", x, net.conv(net.apply("GlobalAveragePool", x), x.channels, then="Sigmoid")),
        lambda: net.activate(net.batch_norm(x), then),
        lambda: net.pool(x, 3, pick([1, 2]), pick(["MaxPool", "AveragePool"])),
        lambda: net.upsample(net.pool(x, 3), channels),
        lambda: net.resize(net.pool(x, 3), 2, pick(["nearest", "linear"])),
    ]
    return pick(layers)()


@pytest.mark.parametrize("seed", range(60))
def test_it_agrees_and_has_the_same_bits_on_any_threads(seed):
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    net = Network(pick([1, 3, 20]), pick([7, 45, 130]), pick([14, 77, 150]))
    y = net.conv(net.x, pick([16, 40]), pick([1, 3]))
    for _ in range(5):
        y = add_layer(net, y, pick)
    model = net.model(y).SerializeToString()
    feed = {"x": random.standard_normal((pick([1, 2]), *net.shape[1:]), np.float32)}
    (expected,) = onnxruntime.InferenceSession(model).run(None, feed)
    plan = tilefuse.compile(model)
    alone, shared = (tilefuse.Session(plan, threads=threads).run(feed)["y"] for threads in (1, 3))
    np.testing.assert_allclose(alone, expected, rtol=0, atol=3e-5 * np.abs(expected).max())
    np.testing.assert_array_equal(shared, alone)
