"""Convolutions and batch norms against NumPy, and what fuses into them."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, int4

from tests.command.model import assert_same_bits, assert_within
from tests.command.operators import in_opset
from tests.evaluator import evaluator_of


def convolved(x, w, group=1, strides=None, dilations=None, pads=None, output_padding=None, transposed=False):
    """In float64, by shifted slices."""
    axes = x.ndim - 2
    strides, dilations = np.array(strides or [1] * axes), np.array(dilations or [1] * axes)
    before, after = np.reshape(pads or [0] * 2 * axes, (2, axes))
    reach = (np.array(w.shape[2:]) - 1) * dilations + 1
    if transposed:
        places = np.array(x.shape[2:])
        lengths = (places - 1) * strides + reach + (output_padding or 0)
    else:
        x = np.pad(x, [(0, 0), (0, 0), *zip(before, after)])
        places = lengths = (x.shape[2:] - reach) // strides + 1
    x = x.astype(float).reshape(len(x), group, x.shape[1] // group, *x.shape[2:])
    w = w.astype(float).reshape(group, -1, *w.shape[1:])
    y = np.zeros((len(x), group, w.shape[1 + transposed], *lengths))
    for tap in itertools.product(*map(range, w.shape[3:])):
        under = (..., *map(slice, tap * dilations, tap * dilations + places * strides, strides))
        if transposed:
            y[under] += np.einsum("ngc...,gcm->ngm...", x, w[(..., *tap)])
        else:
            y += np.einsum("ngc...,gmc->ngm...", x[under], w[(..., *tap)])
    y = y.reshape(len(y), group * y.shape[2], *lengths)
    return y[(..., *map(slice, before, lengths - after))] if transposed else y


def spelled(transposed=False, **attributes):
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    return ("ConvTranspose" if transposed else "Conv") + (f"<{listed}>" if listed else "")


def normal(random, **shapes):
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def ops(model, *flags):
    return [step["op"] for step in model.inspect(*flags)["steps"]]


def leaky(x):
    return np.where(x < 0, x * 0.25, x)


CASES = {
    "long": ((2, 20, 1000), (70, 20, 7), {"dilations": [3], "pads": [9, 4]}),
    "one output": ((1, 32, 500), (1, 32, 7), {"pads": [3, 3]}),
    "stem": ((1, 3, 45, 39), (24, 3, 7, 7), {"strides": [2, 2], "pads": [3, 2, 1, 3]}),
    "deep": ((3, 70, 7, 7), (150, 70, 3, 3), {"pads": [1, 1, 1, 1]}),
    "pointwise": ((2, 300, 9, 11), (33, 300, 1, 1), {"strides": [2, 2]}),
    "unpadded": ((1, 16, 30, 31), (16, 16, 3, 2), {"dilations": [2, 1]}),
    "patches": ((2, 3, 32, 48), (40, 3, 16, 16), {"strides": [16, 16]}),
    "far apart": ((1, 5, 9, 8), (6, 5, 3, 3), {"dilations": [40, 30], "pads": [40, 30, 40, 33]}),
    "volume": ((2, 4, 5, 6, 7), (9, 4, 2, 3, 2), {"strides": [1, 2, 3], "pads": [1, 0, 2, 0, 3, 1]}),
    "four axes": ((1, 2, 3, 4, 3, 4), (3, 2, 2, 2, 1, 3), {"pads": [1, 0, 0, 1, 0, 0, 1, 1]}),
    "narrow groups": ((1, 12, 50), (21, 4, 3), {"group": 3, "pads": [1, 1]}),
    "wide groups": ((1, 8, 9, 9), (160, 4, 2, 2), {"group": 2}),
    "depthwise": ((2, 83, 13, 12), (83, 1, 3, 3), {"group": 83, "strides": [2, 1], "pads": [1, 1, 1, 1]}),
    "depthwise unpadded": ((1, 96, 400), (96, 1, 5), {"group": 96, "dilations": [9]}),
    "multiplier": ((1, 4, 20), (12, 1, 3), {"group": 4}),
    "upsampling": ((1, 140, 130), (140, 70, 16), {"transposed": True, "strides": [8], "pads": [4, 4]}),
    "gaps": ((2, 3, 5, 4), (3, 5, 2, 1), {"transposed": True, "strides": [3, 2], "output_padding": [2, 1]}),
    "transposed groups": (
        (1, 6, 7, 9),
        (6, 5, 3, 4),
        {"transposed": True, "group": 2, "strides": [2, 4], "dilations": [3, 2], "pads": [5, 0, 1, 3]},
    ),
    "transposed depthwise": ((1, 20, 60), (20, 1, 4), {"transposed": True, "group": 20, "strides": [2]}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_layout_and_number_of_threads_gives_the_same_bits(build, random, case):
    x_shape, w_shape, attributes = CASES[case]
    tensors = normal(random, x=x_shape, w=w_shape)
    expected = convolved(tensors["x"], tensors["w"], **attributes)
    tensors |= normal(random, side=expected.shape)
    expected += tensors["side"]
    tensors["last"] = np.moveaxis(tensors["x"], 1, -1).copy()
    axes = list(range(2, len(x_shape)))
    conv = spelled(**attributes)

    model = build(f"c = {conv}(x, w) y = Add(c, side)", tensors, inputs="x w side")
    first = model.run("--threads", 1)
    assert_within(first, expected)
    assert_within(model.run("--reference"), expected)
    channels_last = f"""
        t = Transpose<perm = {[0, axes[-1], 1, *axes[:-1]]}>(last)
        c = {conv}(t, w) s = Add(c, side) y = Transpose<perm = {[0, *axes, 1]}>(s)"""
    assert_same_bits(
        np.moveaxis(build(channels_last, tensors, inputs="last").run("--threads", 3), -1, 1), first
    )


def test_every_instruction_set_agrees(build, instruction_sets, monkeypatch, random):
    tensors = normal(random, x=(1, 19, 11, 9), w=(83, 19, 3, 3), d=(83, 1, 2, 2))
    model = build("c = Conv<pads = [1, 1, 1, 1]>(x, w) y = Conv<group = 83>(c, d)", tensors)
    expected = convolved(convolved(tensors["x"], tensors["w"], pads=[1] * 4), tensors["d"], group=83)
    for name in instruction_sets:
        monkeypatch.setenv("TILEFUSE_ISA", name)
        assert_within(model.run(), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (bfloat16, 2e-2), (np.float64, 1e-14)])
def test_other_floats(build, random, dtype, tolerance):
    tensors = normal(random, x=(2, 18, 40), w=(32, 9, 3), b=(32,))
    x, w, b = (value.astype(dtype) for value in tensors.values())
    model = build(
        "a = LeakyRelu<alpha = 0.25>(x) y = Conv<group = 2, pads = [1, 1]>(a, w, b)", {"x": x, "w": w, "b": b}
    )
    y = model.run()
    assert y.dtype == dtype
    assert_within(
        y, convolved(leaky(x.astype(float)), w, 2, pads=[1, 1]) + b.astype(float)[:, None], tolerance
    )


@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
@pytest.mark.parametrize("transposed", [False, True])
def test_same_padding_of_any_length(build, random, side, transposed):
    tensors = normal(random, x=(1, 3, 1), w=(3, 3, 6))
    conv = spelled(transposed, auto_pad=f'"SAME_{side}"', strides=[3])
    model = build(f"y = {conv}(x, w)", tensors, shapes={"x": ["batch", 3, "length"]})
    model.compile()
    for batch, length in [(1, 1), (2, 8), (1, 9), (0, 4)]:
        x = normal(random, x=(batch, 3, length))["x"]
        total = 3 if transposed else 5 - (length - 1) % 3
        pads = sorted([total // 2, total - total // 2], reverse=side == "LOWER")
        assert_within(
            model.run_plan(x=x), convolved(x, tensors["w"], strides=[3], pads=pads, transposed=transposed)
        )
    assert model.run_plan(x=np.zeros((2, 3, 0), np.float32)).shape == (2, 3, 0)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_epilogue_may_broadcast_the_result(build, random, transposed):
    tensors = normal(random, x=(1, 4, 1), w=(4, 4, 3), side=(3, 4, 70))
    attributes = {"strides": [2], "pads": [1, 1], "transposed": transposed}
    shapes = {"x": ["a", 4, "b"], "side": ["c", 4, "d"]}
    model = build(
        f"c = {spelled(**attributes)}(x, w) y = Add(c, side)", tensors, inputs="x side", shapes=shapes
    )
    assert ops(model) == ["Conv"]
    assert_within(model.run_plan(), convolved(tensors["x"], tensors["w"], **attributes) + tensors["side"])


def test_a_vocoder_is_only_convolutions(build, random):
    tensors = normal(
        random, x=(1, 8, 50), up=(8, 16, 4), u=(16, 16, 3), v=(16, 16, 3), out=(1, 16, 7), b=(16,)
    )
    nodes = """
        a = LeakyRelu<alpha = 0.25>(x)  h = ConvTranspose<strides = [2], pads = [1, 1]>(a, up, b)
        c = LeakyRelu<alpha = 0.25>(h)  d = Conv<pads = [2, 2], dilations = [2]>(c, u, b)
        e = Conv<pads = [1, 1]>(c, v)  f = Sum(d, e, h)
        g = LeakyRelu<alpha = 0.25>(f)  y = Conv<pads = [3, 3]>(g, out)"""
    model = build(nodes, tensors, shapes={"x": [1, 8, "frames"]})
    assert ops(model) == ["Conv"] * 4
    expected = evaluator_of(model.proto).run(None, model.inputs)[0]
    assert_within(model.run_plan(), expected)
    assert_same_bits(model.run("--quantize", "int4"), model.run_plan())
    assert_within(model.run("--tensor-parallel", 2), expected)


@pytest.mark.parametrize(
    ("before", "outputs", "steps"),
    [("Add(x, one)", "y", 1), ("Add(x, one)", "y a", 2), ("Sigmoid(x)", "y", 2), ("Mul(x, each)", "y", 2)],
)
def test_a_prologue_leaves_the_padding_zero(build, random, before, outputs, steps):
    tensors = normal(random, x=(1, 4, 9), w=(5, 4, 3), one=(), each=(4, 1))
    model = build(f"a = {before} y = Conv<pads = [2, 2]>(a, w)", tensors, outputs=outputs)
    assert len(ops(model)) == steps
    y = model.run_plan()
    assert_within(y if outputs == "y" else y[0], evaluator_of(model.proto).run(None, model.inputs)[0])


@pytest.mark.parametrize("conv", ["Conv(x, w, b)", "Conv(x, w)", "ConvTranspose<strides = [2, 1]>(x, w, b)"])
def test_a_batch_norm_folds_away(build, random, conv):
    tensors = normal(random, x=(2, 6, 5, 5), w=(6, 6, 2, 2), b=6, scale=6, shift=6, mean=6, each=(6, 1, 1))
    tensors["variance"] = random.uniform(0.5, 2, 6).astype(np.float32)
    nodes = f"""c = {conv}  n = BatchNormalization(c, scale, shift, mean, variance)
                s = Sub(n, each)  y = Div(s, each)"""
    model = build(nodes, tensors)
    report = model.inspect()
    assert [step["op"] for step in report["steps"]] == ["Conv"]
    assert [one["place"] for one in report["steps"][0]["inputs"]] == ["input", "weight", "weight"]
    assert_within(model.run_plan(), evaluator_of(model.proto).run(None, model.inputs)[0])


@pytest.mark.parametrize(("outputs", "expected"), [('y, "", "", "", ""', [1, 3]), ('y, "", spread', [-1, 1])])
def test_an_old_batch_norm_trains_only_if_a_statistic_has_a_name(build, outputs, expected):
    tensors = {"x": np.float32([[1], [3]]), "one": np.float32([1]), "zero": np.float32([0])}
    model = in_opset(build(f"{outputs} = BatchNormalization(x, one, zero, zero, one)", tensors), 13)
    np.testing.assert_allclose(model.run().ravel(), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "scale", [np.float32([1, 2, 3]), np.float32([[1], [np.inf], [3]])], ids=["row", "inf"]
)
def test_other_scales_stay_out_of_the_weight(build, random, scale):
    tensors = normal(random, x=(1, 8, 4), w=(3, 8, 2)) | {"scale": scale}
    y = build("c = Conv(x, w) y = Mul(c, scale)", tensors).run()
    np.testing.assert_allclose(y, convolved(tensors["x"], tensors["w"]) * scale, rtol=1e-5)


def test_channels_stay_last_without_a_copy(build, random):
    tensors = normal(random, x=(2, 5, 20, 9), w=(40, 5, 1, 1), v=(7, 85, 3, 3))
    tensors["flat"] = np.int64([2, -1])
    nodes = """c = Conv(x, w)  t = Tanh(c)  j = Concat<axis = 1>(c, x, t)  d = Conv(j, v)
               y = Reshape(d, flat)  z = Neg(t)"""
    model = build(nodes, tensors, outputs="y z")
    assert "Copy" not in ops(model)
    for actual, expected in zip(model.run_plan(), evaluator_of(model.proto).run(None, model.inputs)):
        assert_within(actual, expected)


def test_integers_are_exact(build, random):
    x = random.integers(200, 256, (1, 300, 4, 4), np.uint8)
    w = random.integers(-128, -100, (3, 300, 3, 3), np.int8)
    tensors = {"x": x, "w": w, "x_zero": np.array(3, np.uint8), "w_zero": np.int8([127, 0, -5])}
    y = build("y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, x_zero, w_zero)", tensors).run()
    centred = w.astype(int) - tensors["w_zero"][:, None, None, None]
    assert_same_bits(y, convolved(x.astype(int) - 3, centred, pads=[1] * 4).astype(np.int32))


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("Conv<group = 0>(x, w)", "0 groups"),
        ("Conv<group = 2>(x, w)", "does not suit the input channels"),
        ("Conv<strides = [0]>(x, w)", "strides must be 1 numbers from 1"),
        ("Conv<strides = [1, 1]>(x, w)", "must be 1 numbers"),
        ("Conv<strides = [1000000]>(x, w)", "at most"),
        ("Conv<pads = [-1, 0]>(x, w)", "pads must be 2 numbers from 0"),
        ("Conv<kernel_shape = [2]>(x, w)", "kernel_shape differs"),
        ("Conv<dilations = [9]>(x, w)", "too short"),
        ('Conv<auto_pad = "SAME">(x, w)', "auto_pad cannot be"),
        ('Conv<auto_pad = "VALID", pads = [1, 1]>(x, w)', "both pads and auto_pad"),
        ("Conv(x, w, b)", "bias"),
        ("ConvTranspose<output_padding = [1]>(x, w)", "output_padding"),
        ("BatchNormalization(x, b, b, b, b)", "scale"),
    ],
)
def test_refusals(build, random, node, complaint):
    assert complaint in build(f"y = {node}", normal(random, x=(1, 4, 6), w=(4, 4, 3), b=3)).refusal()


QUANTIZED = {
    "QDQ": """a = DequantizeLinear(x, scale, zero)  v = DequantizeLinear<axis = 0>(w, scales)
              c = Conv<pads = [1, 1, 1, 1]>(a, v)  y = QuantizeLinear(c, step, zero)""",
    "QLinearConv": "y = QLinearConv<pads = [1, 1, 1, 1]>(x, scale, zero, w, scales, none, step, zero, bias)",
    "ConvInteger": "c = ConvInteger<pads = [1, 1, 1, 1]>(x, w, zero)  y = Cast<to = 1>(c)",
}


@pytest.mark.parametrize("form", QUANTIZED)
def test_a_quantized_convolution_is_one_tuned_step(build, random, form):
    """The scales are powers of two, so float32 is exact."""
    tensors = {
        "x": random.integers(0, 256, (2, 5, 6, 7), np.uint8),
        "w": random.integers(-128, 128, (3, 5, 3, 3), np.int8),
    }
    tensors |= {
        "scale": np.array(0.5, np.float32),
        "scales": np.float32([1, 2, 0.25]),
        "step": np.array(1024, np.float32),
    }
    tensors |= {
        "zero": np.array(120, np.uint8),
        "none": np.zeros(3, np.int8),
        "bias": np.int32([5000, -300, 0]),
    }
    model = build(QUANTIZED[form], tensors)
    assert [(step["op"], step["tuned"]) for step in model.inspect()["steps"]] == [("Conv", True)]
    assert_same_bits(model.run_plan(), evaluator_of(model.proto).run(None, model.inputs)[0])


def quantized(random, name, shape, dtype, axis):
    """The tensors of a DequantizeLinear along an axis, its node, and its values."""
    codes = random.integers(-8, 8, shape).astype(dtype)
    scales = random.uniform(0.5, 2, shape[axis]).astype(np.float32)
    zeros = (random.integers(-8, 8, shape[axis]) * (dtype != float8_e4m3fn)).astype(dtype)
    along = [-1 if one == axis else 1 for one in range(len(shape))]
    values = (codes.astype(np.float32) - zeros.astype(np.float32).reshape(along)) * scales.reshape(along)
    tensors = {f"{name}_codes": codes, f"{name}_scales": scales, f"{name}_zeros": zeros}
    return tensors, f"{name} = DequantizeLinear<axis = {axis}>({', '.join(tensors)})", values


@pytest.mark.parametrize(("case", "dtype"), list(zip(CASES, itertools.cycle([np.int8, int4, float8_e4m3fn]))))
def test_codes_give_the_bits_of_their_values(build, instruction_sets, monkeypatch, random, case, dtype):
    """With its scales as an input, a weight's codes are packed as they are."""
    x_shape, w_shape, attributes = CASES[case]
    of_x, x_node, x = quantized(random, "x", x_shape, np.int8, 1)
    of_w, w_node, w = quantized(random, "w", w_shape, dtype, int(attributes.get("transposed", False)))
    conv = f"y = {spelled(**attributes)}(x, w)"
    for name in instruction_sets:
        monkeypatch.setenv("TILEFUSE_ISA", name)
        expected = build(conv, {"x": x, "w": w}).run()
        model = build(f"{x_node} {w_node} {conv}", of_x | of_w, inputs="x_codes w_scales")
        assert model.inspect()["steps"][-1]["attributes"].count("_scaled=1") == 2
        assert_same_bits(model.run_plan(), expected)
    assert_within(expected, convolved(x, w, **attributes))
    assert_within(model.run("--reference"), expected)
    given = build(f"{x_node} {w_node} {conv}", of_x | of_w, inputs=" ".join(of_x | of_w))
    assert_same_bits(given.run("--threads", 3), expected)


def test_a_scale_folds_into_the_weight_of_a_quantized_input(build, random):
    of_x, x_node, x = quantized(random, "x", (2, 6, 9), np.int8, 1)
    tensors = normal(random, w=(20, 6, 3), factor=(20, 1)) | of_x
    model = build(f"{x_node} c = Conv(x, w) y = Div(c, factor)", tensors, inputs="x_codes")
    [step] = model.inspect()["steps"]
    assert "epilogue=$0, a_scaled=1" in step["attributes"]
    assert_within(model.run_plan(), convolved(x, tensors["w"]) / tensors["factor"])


def test_an_input_with_scales_along_its_pixels_is_dequantized_first(build, random):
    of_x, x_node, x = quantized(random, "x", (2, 6, 9), np.int8, 2)
    tensors = normal(random, w=(20, 6, 3)) | of_x
    model = build(f"{x_node} y = Conv(x, w)", tensors, inputs="x_codes")
    assert ops(model) == ["Dequantize", "Conv"]
    assert_within(model.run_plan(), convolved(x, tensors["w"]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_constant_weight_stays_in_codes_whichever_axis_has_its_scales(build, random, transposed, axis):
    of_w, w_node, w = quantized(random, "w", (32, 32, 3, 3), np.int8, axis)
    tensors = normal(random, x=(1, 32, 5, 5))
    model = build(f"{w_node} y = {spelled(transposed)}(x, w)", tensors | of_w)
    assert model.inspect()["weight_bytes"] < 1.5 * w.size
    assert_within(model.run_plan(), convolved(tensors["x"], w, transposed=transposed))


@pytest.mark.parametrize("codes", [np.int8, np.uint8])
def test_a_quantized_network_stays_in_bytes(build, random, codes):
    """The scales are powers of two, so float32 is exact."""
    tensors = {
        "x": random.integers(0, 100, (2, 16, 9, 8)).astype(codes),
        "full": random.integers(-128, 128, (16, 16, 3, 3), np.int8),
        "each": random.integers(-128, 128, (32, 1, 3, 3), np.int8),
        "small": np.float32(2**-10),
        "one": np.float32(1),
        "two": np.float32(2),
        "zero": np.array(50, codes),
    }

    def through_codes(name, node, scale):
        return f"""{name}0 = {node}  {name}1 = QuantizeLinear({name}0, {scale}, zero)
                   {name} = DequantizeLinear({name}1, {scale}, zero)"""

    nodes = [
        "a = DequantizeLinear(x, one, zero)",
        "u = DequantizeLinear(full, small)  v = DequantizeLinear(each, small)",
        through_codes("b", "Conv<pads = [1, 1, 1, 1]>(a, u)", "two"),
        through_codes("c", "Add(a, b)", "two"),
        through_codes("d", "Concat<axis = 1>(b, c)", "two"),
        through_codes("e", "MaxPool<kernel_shape = [2, 2]>(d)", "two"),
        "f = Conv<group = 32>(e, v)  y = QuantizeLinear(f, one, zero)",
    ]
    model = build(" ".join(nodes), tensors)
    steps = model.inspect()["steps"]
    assert [step["op"] for step in steps] == ["Conv", "Map", "Concat", "Pool", "Pool", "Conv"]
    assert {step["outputs"][0]["type"] for step in steps} == {np.dtype(codes).name}
    assert_same_bits(model.run_plan(), evaluator_of(model.proto).run(None, model.inputs)[0])


@pytest.mark.parametrize("channels", [16, 64, 512])
def test_the_error_of_winograd_is_as_documented(build, random, channels):
    tensors = normal(random, x=(1, channels, 16, 16), w=(32, channels, 3, 3))
    model, expected = build("y = Conv(x, w)", tensors), convolved(tensors["x"], tensors["w"])
    errors = [np.std(model.run(*flags) - expected) / np.std(expected) for flags in ([], ["--no-winograd"])]
    page = (Path(__file__).parents[3] / "docs" / "numerics.md").read_text()
    (stated,) = re.findall(rf"^\| {channels} \| (\S+) \| (\S+) \|$", page, re.MULTILINE)
    assert errors == pytest.approx(list(map(float, stated)), rel=0.25)


def test_a_half_precision_weight_is_rounded_before_it_is_multiplied(build, random):
    x, codes = (
        random.standard_normal((1, 40, 30)).astype(np.float16),
        random.integers(-128, 128, (20, 40, 3), np.int8),
    )
    scale = np.array(0.0123, np.float16)
    expected = build("y = Conv(x, w)", {"x": x, "w": codes * scale}).run()
    tensors = {"x": x, "codes": codes, "scale": scale}
    assert_same_bits(
        build("w = DequantizeLinear(codes, scale) y = Conv(x, w)", tensors, "x scale").run(), expected
    )


def test_an_output_shape_may_begin_with_the_batch_and_the_channels(build, random):
    tensors = {"x": random.standard_normal((2, 4, 3), np.float32), "w": np.ones((4, 3, 3), np.float32)}
    node = "ConvTranspose<group = 2, strides = [2], output_shape = {}>(x, w)".format
    y, z = build(f"y = {node([2, 6, 6])} z = {node([6])}", tensors, outputs="y z").run()
    np.testing.assert_array_equal(y, z, strict=True)
    assert "other channels" in build(f"y = {node([2, 3, 6])}", tensors).refusal()
