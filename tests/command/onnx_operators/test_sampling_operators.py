"""Operators that read images where their inputs say. tests/real compares more cases with ONNX Runtime."""

import numpy as np
import pytest

from tests.command.codes import normal
from tests.command.model import assert_same_bits
from tests.command.operators import assert_close, assert_matches_onnx, symbolic


def deformable(build, random, lengths, moves=0.0, attributes="group = 2, offset_group = 3"):
    """A window of 2 along each axis, whose taps move by `moves`."""
    axes, results = len(lengths), [length - 1 for length in lengths]
    tensors = {"x": normal(random, (2, 6, *lengths)), "w": normal(random, (4, 3, *[2] * axes))}
    tensors["offset"] = np.float32(moves * normal(random, (2, 3 * 2**axes * axes, *results)))
    tensors |= {"b": normal(random, 4), "mask": np.ones((2, 3 * 2**axes, *results), np.float32)}
    nodes = f"y = DeformConv<{attributes}>(x, w, offset, b, mask) plain = Conv<group = 2>(x, w, b)"
    return build(nodes, tensors, "x offset mask", "y plain", symbolic(tensors, "x offset mask"))


def test_a_deformable_convolution(build, random):
    model = deformable(build, random, (3, 4), moves=2)
    assert_matches_onnx(model, mask=normal(random, model.inputs["mask"].shape))
    assert_close(model.run("--reference"), model.run())


@pytest.mark.parametrize("lengths", [(5,), (3, 4, 2), (2, 3, 2, 2), (70, 50)])
def test_without_offsets_it_is_a_convolution(build, random, lengths):
    assert_close(*deformable(build, random, lengths).run())


@pytest.mark.parametrize("flags", [[], ["--reference"]])
def test_a_tap_that_is_far_outside_reads_zero_and_one_at_nan_gives_nan(build, random, flags):
    model = deformable(build, random, (5,))
    offset = np.broadcast_to(np.float32([-np.inf, 3e38, np.inf, np.nan]), model.inputs["offset"].shape)
    y = model.run(*flags, offset=offset)[0]
    bias = model.run(mask=0 * model.inputs["mask"])[0]
    assert_same_bits(y[..., :3].copy(), bias[..., :3].copy())
    assert np.isnan(y[..., 3]).all()


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ("group = 2", "the offset is"),
        ("group = 2, offset_group = 0", "out of range"),
        ("group = 4", "channels"),
    ],
)
def test_a_deformable_convolution_is_refused(build, random, attributes, complaint):
    assert complaint in deformable(build, random, (3, 4), attributes=attributes).refusal()


def test_a_grid_interpolates_integers_and_then_truncates(build):
    tensors = {"x": np.int32([[[-10, 15]]]), "grid": np.float32([[[-1], [-0.5], [0], [1]]])}
    model = build("y = GridSample<align_corners = 1>(x, grid)", tensors)
    assert_close(model.run(), np.int32([[[-10, -3, 2, 15]]]))


def test_max_roi_pool(build):
    x = -np.arange(48, dtype=np.float32).reshape(2, 1, 4, 6)
    boxes = np.float32([[1, 2, 0, 9, 6], [0, 8, 4, 15, 4]])
    node = "y = MaxRoiPool<pooled_shape = [1, 2], spatial_scale = 0.5>(x, boxes)"
    model = build(node, {"x": x, "boxes": boxes}, "x boxes")
    # The first box is columns 1 to 5, whose bins share column 3. Half of the second is outside.
    assert_close(model.run(), np.float32([[[[-25, -27]]], [[[-16, 0]]]]))
    assert "index 2 is out of range" in model.refusal(boxes=boxes + 1)
    assert "a box cannot go" in model.refusal(boxes=boxes * np.float32([1, 1, 1, np.inf, 1]))


def test_unpooling_to_the_inputs_shape_puts_each_maximum_back(build, random):
    x = random.uniform(1, 2, (2, 3, 5, 7)).astype(np.float32)
    window = "<kernel_shape = [2, 2], strides = [2, 2]>"
    nodes = f"pooled, i = MaxPool{window}(x) shape = Shape(x) y = MaxUnpool{window}(pooled, i, shape)"
    y, pooled = build(nodes, {"x": x}, outputs="y pooled", shapes={"x": list("nchw")}).run()
    assert_same_bits(y, np.where(np.isin(x, pooled), x, 0))
