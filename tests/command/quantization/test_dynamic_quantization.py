"""A MatMulInteger takes the scales that follow it, and gives the bits that the separate steps would."""

import numpy as np
import pytest

from tests.command.codes import assert_same, codes, normal, scales

LAYER = """{y}_sums = MatMulInteger(q, {y}_w, z, {y}_z)  {y}_float = Cast<to = 1>({y}_sums)
    {y}_factor = Mul(s, {y}_s)  {y}_scaled = Mul({y}_float, {y}_factor)  {y} = Add({y}_b, {y}_scaled)"""
PRODUCT = "sums = MatMulInteger(q, w, z)  cast = Cast<to = 1>(sums)  y = Mul(factor, cast)"


def weights_of(random, name, depth, columns, dtype, by_column):
    shape = (columns,) if by_column else ()
    return {
        f"{name}_w": codes(random, (depth, columns), dtype),
        f"{name}_z": codes(random, shape, dtype) if dtype == "uint8" else np.zeros(shape, dtype),
        f"{name}_s": scales(random, shape),
        f"{name}_b": normal(random, (columns,)),
    }


def exact_sums(q, zero, w, w_zero=0):
    return np.float32((q.astype(np.int64) - zero) @ (w.astype(np.int64) - w_zero))


def layer(q, s, z, tensors, name):
    w, w_zero, w_scale, bias = (tensors[f"{name}_{part}"] for part in "wzsb")
    return bias + exact_sums(q, z, w, w_zero) * (s * w_scale)


def ops(report):
    return [step["op"] for step in report["steps"]]


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("shape", [(1, 8), (2, 9, 70), (130, 300)])
def test_a_layer_ends_in_its_matmul(build, random, shape, dtype, by_column):
    tensors = {"x": normal(random, shape), **weights_of(random, "y", shape[-1], 83, dtype, by_column)}
    model = build("q, s, z = DynamicQuantizeLinear(x)" + LAYER.format(y="y"), tensors, outputs="q s z y")
    assert "scaled integer product" in model.compile("--explain").partition("Not fused:")[0]
    *quantized, y = model.run_plan()
    assert_same(y, layer(*quantized, tensors, "y"))
    assert_same(y, model.run("--no-fuse")[-1])


@pytest.mark.parametrize("by_column", [False, True])
def test_projections_of_one_input_merge(build, random, by_column):
    tensors = {"x": normal(random, (7, 70))}
    for name, columns in ("a", 32), ("b", 19):
        tensors |= weights_of(random, name, 70, columns, "int8", by_column)
    nodes = [LAYER.format(y=name) for name in "ab"]
    model = build(
        f"q, s, z = DynamicQuantizeLinear(x) {' '.join(nodes)} y = Concat<axis = 1>(a, b)",
        tensors,
        outputs="q s z y",
    )
    assert ops(model.inspect()).count("MatMul") == 1
    *quantized, y = model.run_plan()
    assert_same(y, np.hstack([layer(*quantized, tensors, name) for name in "ab"]))


@pytest.mark.parametrize("zero", [(), (5,)])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("shape", [(), (1, 1), (5,), (1, 5), (5, 1), (5, 5), (1, 1, 1), (2, 1, 5)])
def test_a_factor_of_any_shape(build, random, shape, is_constant, zero):
    q, z, w = codes(random, (5, 40), "uint8"), codes(random, zero, "uint8"), codes(random, (40, 5), "int8")
    factor = scales(random, shape)
    model = build(PRODUCT, {"q": q, "z": z, "w": w, "factor": factor}, "q z" if is_constant else "q z factor")
    assert_same(model.run(), factor * exact_sums(q, z.reshape(-1, 1), w))


def test_a_sum_that_is_long_enough_to_wrap_still_does(build):
    depth = 70_000
    tensors = {"q": np.full((1, depth), 255, np.uint8), "w": np.full((depth, 1), 127, np.int8)}
    model = build(PRODUCT, {**tensors, "z": np.uint8(0), "factor": np.float32(2)}, "q")
    assert_same(model.run(), np.float32([[2 * (255 * 127 * depth - 2**32)]]))


def test_an_empty_sum_is_still_scaled(build):
    tensors = {"q": np.zeros((3, 0), np.uint8), "w": np.zeros((0, 16), np.int8), "z": np.uint8(1)}
    assert np.isnan(build(PRODUCT, {**tensors, "factor": np.float32(np.nan)}, "q factor").run()).all()
