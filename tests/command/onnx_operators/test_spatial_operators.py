"""Pooling, resizing, padding and their kin, in both orders of the axes in memory."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.command.model import assert_same_bits
from tests.command.operators import assert_close
from tests.evaluator import evaluator_of

SYMBOLIC = {"x": ["n", "c", "h", "w"]}
TO_LAST, TO_FIRST = "perm = [0, 2, 3, 1]", "perm = [0, 3, 1, 2]"


def in_both_orders(build, node, x, constants=None, inputs="x"):
    """Gives `node`'s result, which must not depend on the threads or on which axis is the dense one."""
    model = build(f"y = {node}", {"x": x, **(constants or {})}, inputs, shapes=SYMBOLIC)
    result = model.run("--threads", 1)
    np.testing.assert_allclose(model.run("--reference"), result, rtol=1e-5, atol=1e-5)
    nodes = f"t = Transpose<{TO_FIRST}>(x) u = {node.replace('(x', '(t')} y = Transpose<{TO_LAST}>(u)"
    last = build(nodes, {"x": x.transpose(0, 2, 3, 1), **(constants or {})}, inputs, shapes=SYMBOLIC)
    assert_same_bits(last.run("--threads", 3).transpose(0, 3, 1, 2), result)
    return result


def reference(build, node, tensors):
    model = build(f"y = {node}", tensors)
    return evaluator_of(model.proto).run(None, model.inputs)[0]


def windows(x, kernel, strides, dilations, pads, fill):
    """As [n, c, h, w, taps]."""
    padded = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]], constant_values=fill)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations)]
    view = sliding_window_view(padded, spans, (2, 3))
    view = view[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    return view.reshape(*view.shape[:4], -1)


WINDOWS = [
    ((2, 19, 45, 37), [3, 3], [2, 2], [1, 1], [1, 1, 1, 1]),
    ((1, 3, 9, 700), [2, 5], [1, 3], [3, 2], [0, 4, 1, 2]),
    ((1, 300, 40, 2), [35, 1], [2, 1], [1, 1], [20, 0, 3, 0]),
]


@pytest.mark.parametrize(("shape", "kernel", "strides", "dilations", "pads"), WINDOWS)
def test_pools(build, random, shape, kernel, strides, dilations, pads):
    x = random.standard_normal(shape, np.float32)
    window = f"kernel_shape = {kernel}, strides = {strides}, dilations = {dilations}, pads = {pads}"
    taps = windows(x, kernel, strides, dilations, pads, np.nan)
    for node, expected in [
        (f"MaxPool<{window}>", np.nanmax(taps, -1)),
        (f"AveragePool<{window}>", np.nanmean(taps, -1)),
        (f"AveragePool<{window}, count_include_pad = 1>", np.nan_to_num(taps).mean(-1)),
        (f"LpPool<{window}>", np.sqrt(np.nansum(taps**2, -1))),
    ]:
        assert_close(in_both_orders(build, f"{node}(x)", x), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16, np.float64])
def test_max_pool_gives_the_first_of_equal_maxima(build, random, dtype):
    x = random.integers(-2, 2, (2, 3, 8, 7)).astype(dtype)
    node = "y, at = MaxPool<kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]>(x)"
    y, at = build(node, {"x": x}, outputs="y at", shapes=SYMBOLIC).run()
    window = [3, 2], [2, 1], [1, 1], [1, 0, 1, 1]
    first = windows(x.astype(float), *window, -np.inf).argmax(-1, keepdims=True)
    expected = np.take_along_axis(windows(np.arange(x.size).reshape(x.shape), *window, -1), first, -1)
    assert_same_bits([y, at], [x.ravel()[expected[..., 0]], expected[..., 0]])


@pytest.mark.parametrize(
    ("padding", "pads_by_shape"),
    [
        ('auto_pad = "SAME_UPPER"', {(4, 6): [1, 0, 1, 0], (8, 7): [0, 0, 1, 1]}),
        ('auto_pad = "SAME_LOWER"', {(4, 6): [1, 0, 1, 0], (8, 7): [1, 1, 0, 0]}),
        ("ceil_mode = 1", {(4, 6): [0, 0, 2, 0], (8, 7): [0, 0, 1, 1]}),
    ],
)
def test_one_plan_pools_any_size(build, random, padding, pads_by_shape):
    node = f"y = AveragePool<kernel_shape = [3, 2], strides = [3, 2], {padding}>(x)"
    model = build(node, {"x": np.float32([])}, shapes=SYMBOLIC)
    model.compile()
    for shape, pads in pads_by_shape.items():
        x = random.standard_normal((2, 3, *shape), np.float32)
        assert_close(model.run_plan(x=x), np.nanmean(windows(x, [3, 2], [3, 2], [1, 1], pads, np.nan), -1))
    assert model.run_plan(x=np.zeros((0, 2, 3, 5), np.float32)).shape[:2] == (0, 2)


def test_reductions_over_several_axes(build, random):
    x = random.standard_normal((3, 70, 6, 37), np.float32)  # Short enough to be summed alike in both orders.
    assert_close(in_both_orders(build, "GlobalAveragePool(x)", x), x.mean((2, 3), keepdims=True))
    assert_close(in_both_orders(build, "GlobalMaxPool(x)", x), x.max((2, 3), keepdims=True))
    norms = (np.abs(x) ** 3).sum((2, 3), keepdims=True) ** (1 / 3)
    assert_close(in_both_orders(build, "GlobalLpPool<p = 3>(x)", x), norms)
    apart = build("y = ReduceMean(x, axes)", {"x": x, "axes": np.int64([0, 3])})
    assert_close(apart.run(), x.mean((0, 3), keepdims=True))


FILTERS = [
    'mode = "nearest"',
    'mode = "linear"',
    'mode = "linear", antialias = 1',
    'mode = "cubic", antialias = 1, exclude_outside = 1',
    'mode = "cubic", cubic_coeff_a = -0.5',
]
ALIGNMENTS = ["half_pixel", "half_pixel_symmetric", "half_pixel", "asymmetric", "pytorch_half_pixel"]


@pytest.mark.parametrize(("mode", "alignment"), list(zip(FILTERS, ALIGNMENTS)))
# No position is within a rounding of a tie, which the evaluator would break in float64.
@pytest.mark.parametrize(("scales", "inputs"), [([1, 1, 2, 0.375], "x"), ([1, 1, 0.31, 2.7731], "x scales")])
def test_resize(build, random, mode, alignment, scales, inputs):
    x, scales = random.standard_normal((2, 18, 21, 150), np.float32), np.float32(scales)
    node = f'Resize<{mode}, coordinate_transformation_mode = "{alignment}">(x, "", scales)'
    expected = reference(build, node, {"x": x, "scales": scales})
    assert_close(in_both_orders(build, node, x, {"scales": scales}, inputs), expected)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("alignment", ["align_corners", "tf_crop_and_resize"])
@pytest.mark.parametrize("inputs", ["x", "x scales"])
def test_corners_lie_where_they_would_for_the_same_sizes(build, random, mode, alignment, inputs):
    x = random.standard_normal((1, 7, 7, 23), np.float32)
    roi = np.float32([0, 0, 0.125, 0.25, 1, 1, 1, 0.875])
    node = f'Resize<mode = "{mode}", coordinate_transformation_mode = "{alignment}">'
    expected = reference(build, f'{node}(x, roi, "", s)', {"x": x, "roi": roi, "s": np.int64([1, 7, 10, 8])})
    constants = {"roi": roi, "scales": np.float32([1, 1.1, 1.5, 0.37])}
    assert_close(in_both_orders(build, f"{node}(x, roi, scales)", x, constants, inputs), expected)


HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
}
POSITIONS = {
    "half_pixel": lambda i, length, count: (i + HALF) * length / count - HALF,
    "half_pixel_symmetric": lambda i, length, count: (i + HALF) * length / count - HALF,
    "tf_half_pixel_for_nn": lambda i, length, count: (i + HALF) * length / count,
    "align_corners": lambda i, length, count: Fraction(i * (length - 1), count - 1),
    "asymmetric": lambda i, length, count: Fraction(i * length, count),
}


def nearest(alignment, rounding, length, count):
    positions = (POSITIONS[alignment](i, length, count) for i in range(count))
    return [min(max(ROUNDINGS[rounding](position), 0), length - 1) for position in positions]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("alignment", POSITIONS)
@pytest.mark.parametrize("policy", ["stretch", "not_larger"])
def test_sizes_break_ties_as_exact_arithmetic_does(build, alignment, rounding, policy):
    attributes = f"""coordinate_transformation_mode = "{alignment}", nearest_mode = "{rounding}",
                     keep_aspect_ratio_policy = "{policy}" """
    pairs = [(20, 6), (26, 64), (2, 7), (14, 18), (49, 21), (22, 15)]
    nodes = " ".join(f'y{i} = Resize<{attributes}>(x{i}, "", "", s{i})' for i in range(len(pairs)))
    tensors = {f"x{i}": np.arange(length, dtype=np.float32) for i, (length, _) in enumerate(pairs)}
    inputs, outputs = " ".join(tensors), " ".join(tensors).replace("x", "y")
    tensors |= {f"s{i}": np.int64([count]) for i, (_, count) in enumerate(pairs)}
    results = build(nodes, tensors, inputs, outputs).run()
    assert [y.tolist() for y in results] == [nearest(alignment, rounding, *pair) for pair in pairs]


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("alignment", ["half_pixel", "half_pixel_symmetric", "asymmetric"])
@pytest.mark.parametrize(("length", "count"), [(10, 3), (5, 6), (6, 4), (9, 12), (10, 4)])
def test_the_error_of_a_scale_does_not_break_a_tie(build, alignment, rounding, length, count):
    node = f'Resize<coordinate_transformation_mode = "{alignment}", nearest_mode = "{rounding}">(x, "", s)'
    y = build(
        f"y = {node}", {"x": np.arange(length, dtype=np.float32), "s": np.float32([count / length])}
    ).run()
    assert y.tolist() == nearest(alignment, rounding, length, count)


def test_a_region_may_run_backwards_and_leave_the_input(build, random):
    x = random.standard_normal((1, 20, 300, 9), np.float32)
    constants = {"roi": np.float64([0, 0, 1.2, -0.3, 1, 1, 0.1, 2]), "sizes": np.int64([1, 20, 50, 13])}
    attributes = 'mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize"'
    node = f'Resize<{attributes}, extrapolation_value = 7.0>(x, roi, "", sizes)'
    assert_close(in_both_orders(build, node, x, constants), reference(build, node, {"x": x, **constants}))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_resized_integers_are_rounded_and_saturate(build, random, dtype):
    x = (random.integers(0, 2, (1, 2, 5, 6)) * np.iinfo(dtype).max).astype(dtype)
    node, tensors = 'Resize<mode = "cubic">(x, "", s)', {"x": x, "s": np.float32([1, 1, 1, 2])}
    exact = reference(build, node, {**tensors, "x": x.astype(float)})
    expected = exact.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    assert_same_bits(build(f"y = {node}", tensors).run(), expected)


def test_simple_scales_need_no_step_to_find_the_sizes(build):
    tensors = {"x": np.float32([]), "s": np.float32([1, 1, 2, 1.5])}
    ops = [step["op"] for step in build('y = Resize(x, "", s)', tensors, shapes=SYMBOLIC).inspect()["steps"]]
    assert (ops.count("Resize"), ops.count("Measure")) == (2, 0)


def test_a_scale_counts_as_the_decimal_that_it_stands_for(build):
    assert (
        build('y = Resize(x, "", s)', {"x": np.ones(10, np.float32), "s": np.float32([0.7])}).run().size == 7
    )


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (6, "Upsample<height_scale = 1.0, width_scale = 2.0>(x)", [1, 1, 2, 2, 3, 3, 4, 4]),
        (7, 'Upsample<mode = "linear", scales = [1.0, 1.0, 1.0, 2.0]>(x)', [1, 1.5, 2, 2.5, 3, 3.5, 4, 4]),
        (10, "Resize(x, s)", [1, 3]),
        (10, "Pad<pads = [0, 0, 0, 1, 0, 0, 0, -2], value = 9.0>(x)", [9, 1, 2]),
    ],
)
def test_old_forms(build, tmp_path, opset, node, expected):
    model = build(f"y = {node}", {"x": np.float32([[[[1, 2, 3, 4]]]]), "s": np.float32([1, 1, 1, 0.6])})
    model.proto.opset_import[0].version = opset
    onnx.save(model.proto, tmp_path / "model.onnx")
    assert model.run().ravel().tolist() == expected


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize(("dtype", "inputs"), [(np.float32, "x"), (np.int64, "x pads value axes")])
def test_pad_crops_first_and_may_exceed_the_axis(build, random, mode, dtype, inputs):
    x = random.integers(-99, 99, (2, 3, 5, 40)).astype(dtype)
    constants = {"pads": np.int64([-3, 8, 1, 50, -1, 2]), "value": dtype(7), "axes": np.int64([-1, 2, 1])}
    fill = {"constant_values": 7} if mode == "constant" else {}
    expected = np.pad(x[:, :, :-1, 3:], [(0, 0), (1, 2), (8, 0), (0, 50)], mode, **fill)
    node = f'Pad<mode = "{mode}">(x, pads, value, axes)'
    assert_same_bits(in_both_orders(build, node, x, constants, inputs), expected)


@pytest.mark.parametrize("pads", [[-4, 0, 2, 0], [0, 7, 0, -6], [5, -6, -4, 3]])
def test_a_negative_pad_may_reach_into_the_padding_at_the_other_end(build, pads):
    tensors = {"x": np.ones((3, 5), np.float32), "pads": np.int64(pads), "fill": np.float32(-1)}
    expected = np.full(np.add(pads[:2], pads[2:]) + tensors["x"].shape, -1, np.float32)
    for inputs, flags in itertools.product(["x", "x pads"], [[], ["--reference"]]):
        assert_same_bits(build("y = Pad(x, pads, fill)", tensors, inputs).run(*flags), expected)


@pytest.mark.parametrize("length", [0, 20001])
def test_pad_of_a_vector(build, length):
    x = np.arange(length, dtype=np.float32)
    model = build("y = Pad(x, pads)", {"x": x, "pads": np.int64([9000, 3])}, shapes={"x": ["n"]})
    assert_same_bits(model.run(), np.pad(x, (9000, 3)))


def test_operators_that_are_spelled_in_others(build, random):
    shape = (2, 8, 6, 4)
    x, scale, bias = (random.standard_normal(size, np.float32) for size in (shape, 8, 8))
    tensors = {"x": x, "scale": scale, "bias": bias, "size": np.int64([3, 7])}

    def standardized(groups):
        rows = x.reshape(2, groups, -1)
        rows = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
        return rows.reshape(shape) * scale[:, None, None] + bias[:, None, None]

    squares = sliding_window_view(np.pad(x**2, [(0, 0), (1, 2), (0, 0), (0, 0)]), 4, 1).sum(-1)
    expected = {
        "InstanceNormalization(x, scale, bias)": standardized(8),
        "GroupNormalization<num_groups = 2>(x, scale, bias)": standardized(2),
        "LRN<size = 4, alpha = 0.5, bias = 2.0>(x)": x / (2 + squares / 8) ** 0.75,
        "LpNormalization<p = 1, axis = 1>(x)": x / np.abs(x).sum(1, keepdims=True),
        "MeanVarianceNormalization<axes = [3, 1]>(x)": (x - x.mean((1, 3), keepdims=True))
        / x.std((1, 3), keepdims=True),
    }
    for node in [
        "DepthToSpace<blocksize = 2>(x)",
        'DepthToSpace<blocksize = 2, mode = "CRD">(x)',
        "SpaceToDepth<blocksize = 2>(x)",
        "CenterCropPad<axes = [2, 3]>(x, size)",
    ]:
        expected[node] = reference(build, node, tensors)
    for node, wanted in expected.items():
        assert_close(build(f"y = {node}", tensors, shapes=SYMBOLIC).run(), wanted)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(build, random, padding):
    x = random.standard_normal((2, 3, 5, 4), np.float32)
    for mode, corners in itertools.product(["nearest", "linear", "cubic"], [0, 1]):
        # Beyond the border, the reference moves a cubic's centre where PyTorch only moves its taps.
        reach = 1 if (mode, padding) == ("cubic", "border") else 3
        tensors = {"x": x, "grid": random.uniform(-reach, reach, (2, 3, 6, 2)).astype(np.float32)}
        node = f'GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}>(x, grid)'
        expected = reference(build, node, tensors)
        assert_close(build(f"y = {node}", tensors, "x grid", shapes=SYMBOLIC).run(), expected)


@pytest.mark.parametrize("attributes", ['mode = "avg"', 'mode = "max"', "sampling_ratio = 2"])
def test_roi_align_of_boxes_that_leave_the_image_or_are_empty(build, random, attributes):
    tensors = {
        "x": random.standard_normal((2, 3, 6, 9), np.float32),
        "boxes": np.float32([[1, 2, 15.5, 9], [-7, -5, 30, 6.5], [4, 4, 4, 8]]),
        "images": np.int64([1, 0, 1]),
    }
    node = (
        f"RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {attributes}>(x, boxes, images)"
    )
    expected = reference(build, node, tensors)
    model = build(f"y = {node}", tensors, "x boxes", shapes=SYMBOLIC)
    assert_close(model.run(), expected)
    assert "too large" in model.refusal(boxes=np.full((3, 4), np.inf, np.float32))


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("MaxPool<kernel_shape = [2]>(x)", "no window for 2 spatial axes"),
        ("MaxPool<kernel_shape = [2, 2], strides = [1, 0]>(x)", "its strides must be"),
        ("MaxPool<kernel_shape = [2, 9]>(x)", "larger than the padded input"),
        ("MaxPool<kernel_shape = [2, 5], strides = [2, 2]>(x)", "larger than the padded input"),
        ('AveragePool<kernel_shape = [2, 2], auto_pad = "SAME">(x)', "auto_pad cannot be 'SAME'"),
        ("LpPool<kernel_shape = [2, 2], p = 0>(x)", "must be positive"),
        ("Resize(x)", "either scales or sizes"),
        ('Resize(x, "", negative)', "must be positive"),
        ('Resize(x, "", huge)', "too large"),
        ('Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, "", ones)', "no roi"),
        ("Pad(x, too_much)", "take more than the axis has"),
        ('Pad<mode = "edge">(x, all_of_it)', "nothing to repeat"),
        ("DepthToSpace<blocksize = 2>(x)", "whole blocks"),
        ("GroupNormalization<num_groups = 2>(x, ones, ones)", "equal groups"),
    ],
)
def test_refusals(build, node, complaint):
    tensors = {
        "x": np.ones((1, 3, 4, 4), np.float32),
        "ones": np.float32([1, 1, 1, 1]),
        "negative": np.float32([1, 1, 1, -2]),
        "huge": np.float32([1, 1, 1, 1e30]),
        "too_much": np.int64([0, 0, 0, -3, 0, 0, 0, -2]),
        "all_of_it": np.int64([0, 0, 0, -4, 0, 0, 0, 1]),
    }
    assert complaint in build(f"y = {node}", tensors).refusal()


@pytest.mark.parametrize(("step", "length"), [(3, 10), (10, 30), (5, 23)])
def test_an_inexact_scale_takes_every_nth_element(build, step, length):
    node = 'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , scales)'
    y = build(node, {"x": np.arange(length, dtype=np.float32), "scales": np.float32([1 / step])}).run()
    assert y.tolist() == [step * i for i in range(length // step)]


def test_an_infinite_coordinate_takes_the_border(build):
    tensors = {"x": np.float32([[[[1, 2]]]]), "grid": np.float32([[[[-np.inf, 0], [np.inf, 0]]]])}
    assert build('y = GridSample<padding_mode = "border">(x, grid)', tensors).run().ravel().tolist() == [1, 2]


@pytest.mark.parametrize(
    "pads", [[0, 2, -1, 0, 0, 1, 3, 0], [0, 1, 0, 0, 1, 0, 0, 0], [0, 0, 1, 1, 0, 0, 1, -1]]
)
def test_padding_around_short_rows(build, random, pads):
    x = random.standard_normal((2, 4, 5, 3), np.float32)
    before, after = np.reshape(pads, (2, 4))
    padded = np.pad(x, np.maximum([before, after], 0).T)
    expected = padded[tuple(map(slice, np.maximum(-before, 0), padded.shape + np.minimum(after, 0)))]
    assert_same_bits(build("y = Pad(x, pads)", {"x": x, "pads": np.int64(pads)}).run(), expected)


@pytest.mark.parametrize("reduction", ["Sum", "Mean", "Max", "Min"])
@pytest.mark.parametrize(("shape", "axes"), [((1, 5003), [0, 1]), ((70, 257), [1]), ((3, 4, 300), [0, 2])])
def test_long_dense_reductions(build, random, reduction, shape, axes):
    x = random.uniform(1, 2, shape).astype(np.float32) * (-1 if reduction == "Max" else 1)
    model = build(f"y = Reduce{reduction}(x, axes)", {"x": x, "axes": np.int64(axes)})
    y = model.run("--threads", 1)
    np.testing.assert_allclose(
        y, getattr(x.astype(float), reduction.lower())(tuple(axes), keepdims=True), rtol=1e-6
    )
    assert_same_bits(model.run("--threads", 3), y)
