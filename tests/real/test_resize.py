"""Which element is nearest, where a scale's rounding error would decide."""

import numpy as np
import pytest

from tests.command.operators import in_opset
from tests.real.peer import open_peer

SCALES = [0.2, 0.3, 1 / 3, 0.4, 0.6, 2 / 3, 0.7, 0.8, 1.2, 4 / 3, 1.4, 5 / 3, 1.8, 7 / 3, 2.4]


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    "alignment",
    [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
        "asymmetric",
    ],
)
def test_inexact_scales_pick_what_onnx_runtime_picks(build, alignment, rounding):
    attributes = f'coordinate_transformation_mode = "{alignment}", nearest_mode = "{rounding}"'
    nodes = " ".join(f'y{i} = Resize<{attributes}>(x, "", s{i})' for i in range(len(SCALES)))
    tensors = {"x": np.float32([])} | {f"s{i}": np.float32([scale]) for i, scale in enumerate(SCALES)}
    outputs = " ".join(f"y{i}" for i in range(len(SCALES)))
    model = in_opset(build(nodes, tensors, outputs=outputs, shapes={"x": ["n"]}), 19)
    peer = open_peer(model.proto.SerializeToString())
    for length in 6, 12, 35, 200:
        x = np.arange(length, dtype=np.float32)
        assert [y.tolist() for y in model.run(x=x)] == [y.tolist() for y in peer.run(None, {"x": x})]
