"""Seeded random cases of ONNX's rarer operators, against ONNX Runtime."""

import numpy as np
import pytest

from tests.command.codes import normal
from tests.command.operators import in_opset, symbolic
from tests.real.peer import open_peer


class Case:
    """One node. Its inputs are in order, with None for one that is omitted, and `fixed` are constants."""

    def __init__(self, operator, opset, inputs, fixed=(), outputs=1, tolerance=2e-5, **attributes):
        self.opset, self.tolerance = opset, tolerance
        self.tensors = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
        self.inputs = " ".join(name for name in self.tensors if int(name[1:]) not in fixed)
        self.outputs = [f"y{i}" for i in range(outputs)]
        listed = ", ".join(f"{name} = {np.asarray(value).tolist()!r}" for name, value in attributes.items())
        arguments = ", ".join('""' if x is None else f"x{i}" for i, x in enumerate(inputs))
        listed = f"<{listed}>".replace("'", '"') if listed else ""
        self.node = f"{', '.join(self.outputs)} = {operator}{listed}({arguments})"


def maybe(random, x):
    return x if random.random() < 0.6 else None


def deform_conv(random):
    group, offset_group = random.integers(1, 4, 2)
    channels = group * offset_group * random.integers(1, 4)
    window, strides, dilations = random.integers(1, 4, (3, 2))
    pads, lengths = random.integers(0, 3, 4), random.integers(7, 12, 2)
    results = (lengths + pads[:2] + pads[2:] - (window - 1) * dilations - 1) // strides + 1
    taps = offset_group * window.prod()
    x, w = normal(random, (2, channels, *lengths)), normal(random, (2 * group, channels // group, *window))
    offset, mask = 2 * normal(random, (2, 2 * taps, *results)), normal(random, (2, taps, *results))
    inputs = [x, w, offset, maybe(random, normal(random, 2 * group)), maybe(random, mask)]
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    return Case("DeformConv", 22, inputs, [1], group=group, offset_group=offset_group, **attributes)


def grid_sample(random):
    axes = random.integers(2, 4)
    x = normal(random, (2, 5, *random.integers(2, 7, axes)))
    grid = random.uniform(-2.5, 2.5, (2, *random.integers(1, 9, axes), axes)).astype(np.float32)
    mode = random.choice(["linear", "linear", "nearest", "cubic"][: 6 - axes])
    padding = random.choice(["zeros", "border", "reflection"])
    return Case(
        "GridSample", 22, [x, grid], mode=mode, padding_mode=padding, align_corners=random.integers(2)
    )


def max_roi_pool(random):
    boxes = np.hstack([random.integers(0, 2, (30, 1)), random.integers(-20, 90, (30, 4)) / 2])
    inputs = [normal(random, (2, 3, 17, 23)), np.float32(boxes)]
    scale = random.choice([0.3, 0.5, 1.0])
    return Case("MaxRoiPool", 21, inputs, pooled_shape=random.integers(1, 8, 2), spatial_scale=scale)


def max_unpool(random):
    shape = np.int64([2, 3, *random.integers(6, 9, 2)])
    indices = random.permutation(shape.prod())[:54].reshape(2, 3, 3, 3)
    inputs = [normal(random, indices.shape), indices, shape]
    return Case("MaxUnpool", 22, inputs, [2], kernel_shape=[2, 2], strides=[2, 2])


def det(random):
    side = random.integers(1, 9)
    return Case("Det", 22, [normal(random, (3, side, side))], tolerance=1e-4)


def dft(random):
    """ONNX Runtime's error grows with the length, and it cuts and pads half a spectrum unlike NumPy."""
    inverse, onesided = random.integers(0, 2, 2)
    x = normal(random, (2, *random.integers(2, 90, 2), 1 + inverse if onesided else random.integers(1, 3)))
    length = None if inverse and onesided else maybe(random, random.integers(1, 200))
    inputs = [x, length, random.choice([1, 2, -2])]
    return Case("DFT", 20, inputs, [2], tolerance=1e-4, inverse=inverse, onesided=onesided)


def stft(random):
    length = random.integers(1, 200)
    x = normal(random, (2, 500, 1))
    inputs = [x, random.integers(1, 250), maybe(random, normal(random, length)), length]
    return Case("STFT", 17, inputs, [1, 2, 3], tolerance=1e-4, onesided=random.integers(2))


def linear_attention(random):
    heads, group, tokens, k = random.integers(1, 5, 4)
    v = random.integers(1, 70)
    rule = random.choice(["linear", "gated", "delta", "gated_delta"])
    widths = [
        heads * group * k,
        heads * k,
        heads * v,
        heads * random.choice([1, k]),
        random.choice([1, heads]),
    ]
    query, key, value, decay, beta = (normal(random, (2, tokens, width)) / 2 for width in widths)
    inputs = [query, key, value, maybe(random, normal(random, (2, heads, k, v)))]
    inputs += [-np.abs(decay) if "gated" in rule else None, beta if "delta" in rule else None]
    attributes = {"update_rule": rule, "q_num_heads": heads * group, "kv_num_heads": heads}
    return Case("LinearAttention", 27, inputs, outputs=2, scale=random.choice([0, 0.5]), **attributes)


def causal_conv(random):
    channels, length, taps = random.integers(1, [40, 9, 6])
    inputs = [normal(random, (2, channels, length)), normal(random, (channels, 1, taps))]
    inputs += [
        maybe(random, normal(random, channels)),
        maybe(random, normal(random, (2, channels, taps - 1))),
    ]
    return Case("CausalConvWithState", 27, inputs, [1], 2, activation=random.choice(["none", "silu"]))


def cast_to_e8m0(random):
    x = np.float32(random.choice([0, 1, 1.25, 1.5, 1.75], 999) * 2.0 ** random.integers(-135, 128, 999))
    mode = random.choice(["up", "down", "nearest"])
    case = Case("Cast", 28, [x], tolerance=0, to=24, round_mode=mode, saturate=random.integers(2))
    case.node = case.node.replace("y0", "power") + " y0 = Cast<to = 1>(power)"
    return case


def scatter_of_bools(random):
    inputs = [random.random(9) < 0.5, random.integers(0, 9, (12, 1)), random.random(12) < 0.5]
    return Case("ScatterND", 18, inputs, [1], reduction=random.choice(["add", "mul"]))


RANDOM = [deform_conv, grid_sample, max_roi_pool, max_unpool, det, dft, stft]
RANDOM += [linear_attention, causal_conv, cast_to_e8m0, scatter_of_bools]


def assert_agrees(build, case, has_symbols):
    shapes = symbolic(case.tensors, case.inputs) if has_symbols else None
    model = in_opset(build(case.node, case.tensors, case.inputs, " ".join(case.outputs), shapes), case.opset)
    expected = open_peer(model.proto.SerializeToString()).run(None, model.inputs)
    actual = model.run()
    for one, other in zip(actual if isinstance(actual, list) else [actual], expected, strict=True):
        bound = case.tolerance and case.tolerance * np.abs(other).max(initial=0)
        np.testing.assert_allclose(one, other, rtol=0, atol=bound, strict=True, err_msg=case.node)


@pytest.mark.parametrize("draw", RANDOM)
def test_random_cases(build, random, draw):
    for trial in range(16):
        assert_agrees(build, draw(random), has_symbols=trial % 2 == 1)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Affine", {"alpha": 2.0, "beta": -0.5}),
        ("Crop", {"border": [1, 0, 2, 1]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": -0.5}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": -0.5}),
    ],
)
def test_an_experimental_operator(build, random, operator, attributes):
    assert_agrees(build, Case(operator, 8, [normal(random, (2, 3, 4, 5))], **attributes), has_symbols=True)


def test_dynamic_slice(build, random):
    case = Case("DynamicSlice", 9, [normal(random, (4, 5, 6)), [1, -3], [99, -1], [2, 0]])
    assert_agrees(build, case, has_symbols=False)
