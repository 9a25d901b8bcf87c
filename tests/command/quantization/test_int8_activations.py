"""Activations are rounded to int8 when the flag or the model asks, and at no other time."""

import numpy as np
import pytest

from tests.command.codes import (
    assert_close,
    assert_same,
    codes,
    n_bits_weight,
    normal,
    product,
    relative_error,
    scales,
)

INT8 = ["--activations", "int8"]


def assert_rounded(actual, expected):
    """Rounding normal values to int8 in small blocks loses about 0.5%."""
    assert 0.002 < relative_error(actual, expected) < 0.01


def n_bits(build, random, accuracy_level, bits=4, zero_points=None):
    tensors, weight = n_bits_weight(random, 107, 35, bits, 32, zero_points)
    x = normal(random, (9, 107))
    attributes = f"K = 107, N = 35, bits = {bits}, block_size = 32, accuracy_level = {accuracy_level}"
    node = f"y = com.microsoft.MatMulNBits<{attributes}>(x, {', '.join(tensors)})"
    return build(node, {"x": x, **tensors}), product(x, weight)


@pytest.mark.parametrize("zero_points", [None, "packed"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_accuracy_level_4_asks_and_the_flag_overrides(build, random, bits, zero_points):
    model, expected = n_bits(build, random, 4, bits, zero_points)
    assert_rounded(model.run(), expected)
    assert_close(model.run("--activations", "float"), expected)


@pytest.mark.parametrize("accuracy_level", [0, 3])
def test_other_levels_need_the_flag(build, random, accuracy_level):
    model, expected = n_bits(build, random, accuracy_level)
    assert_close(model.run(), expected)
    assert_rounded(model.run(*INT8), expected)
    assert_rounded(model.run(*INT8, "--split-k", 2), expected)
    assert_close(model.run(*INT8, "--exclude", "y"), expected)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_with_weights_quantized_while_compiling(build, random, format):
    x = normal(random, (9, 107))
    model = build("y = MatMul(x, w)", {"x": x, "w": normal(random, (107, 35))}, shapes={"x": ["m", 107]})
    flags = ["--quantize", format, "--rounding", "nearest"]
    held = model.run(*flags, x=np.eye(107, dtype=np.float32))
    assert_rounded(model.run(*flags, *INT8), product(x, held))


@pytest.mark.parametrize("depth", [5, 107, 256])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_int8_by_int8_is_near_the_float_product(build, random, depth, dtype):
    x, w = normal(random, (2, 9, depth), dtype), normal(random, (depth, 35), dtype)
    assert_rounded(
        build("y = MatMul(x, w)", {"x": x, "w": w}).run("--quantize", "int8", *INT8), product(x, w)
    )


@pytest.mark.parametrize(("block", "shared"), [(32, 32), (64, 64), (96, 32), (128, 128), (512, 256)])
def test_rotated_activations_share_a_scale_as_far_as_the_weights_do(build, block, shared):
    """A value far above the others rounds to zero just those that share its scale."""
    x = np.ones((2, 600), np.float32)
    x[0, 0] = 2**20
    model = build("y = MatMul(x, w)", {"x": x, "w": np.eye(600, dtype=np.float32)})
    for flags in [], ["--split-k", 3]:
        y = model.run("--quantize", "int8", "--block-size", block, *INT8, *flags)
        assert not y[0, 32:shared].any()
        np.testing.assert_allclose(y[0, shared:], 1, rtol=0.01)
        np.testing.assert_allclose(y[1], 1, rtol=0.01)


@pytest.mark.parametrize("flags", [[], ["--split-k", 3], ["--tile", "1x32x64"]])
@pytest.mark.parametrize(
    ("codes_type", "scale_type"),
    [
        ("int8", "bfloat16"),
        ("int4", "float32"),
        ("int4", "float16"),
        ("float4_e2m1fn", "float8_e8m0fnu"),
        ("float4_e2m1fn", "float8_e4m3fn"),
    ],
)
def test_one_row_has_the_bits_that_it_has_among_others(build, random, codes_type, scale_type, flags):
    """Alone, it reads most types of scales as they are stored."""
    x, q, s = (
        normal(random, (9, 288)),
        codes(random, (288, 83), codes_type),
        scales(random, (9, 83), scale_type),
    )
    nodes = "w = DequantizeLinear<axis = 0, block_size = 32, output_dtype = 1>(q, s)  y = MatMul(x, w)"
    model = build(nodes, {"x": x, "q": q, "s": s}, shapes={"x": ["m", 288]})
    model.compile(*INT8, *flags)
    together = model.run_plan().copy()
    assert_rounded(together, product(x, q.astype(np.float32) * s.astype(np.float32).repeat(32, axis=0)))
    assert_same(model.run_plan(x=x[4:5]), together[4:5])


@pytest.mark.parametrize("size", [2.0**-124, 2.0**-70, 2.0**100])
def test_the_size_of_a_row_does_not_matter(build, random, size):
    x, w = np.float32(size) * normal(random, (3, 107)), np.float32(1024) * normal(random, (107, 35))
    model = build("y = MatMul(x, w)", {"x": x, "w": w})
    assert_rounded(model.run("--quantize", "int8", *INT8).astype(np.float64) / size, product(x, w) / size)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "float32"),
        (["--quantize", "fp8"], "float8"),
        (["--quantize", "int4", "--block-size", 12], "blocks"),
    ],
)
def test_explain_says_why_a_matmul_kept_float_activations(build, random, flags, reason):
    model = build("y = MatMul(x, w)", {"x": normal(random, (3, 48)), "w": normal(random, (48, 8))})
    not_fused = model.compile("--explain", *INT8, *flags).partition("Not fused:")[2]
    assert "int8 activations: 'y'" in not_fused
    assert reason in not_fused.partition("because")[2].splitlines()[0]
    assert_same(model.run_plan(), model.run(*flags))


@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4"])
def test_nan_or_infinity_takes_its_own_row_and_no_other(build, random, format):
    x = normal(random, (9, 107))
    x[2] = 0
    model = build("y = MatMul(x, w)", {"x": x, "w": normal(random, (107, 35))})
    model.compile("--quantize", format, *INT8)
    expected = model.run_plan().copy()
    assert np.isfinite(expected).all()
    assert not expected[2].any()
    x[0, 0], x[4, 50], x[8, 106] = np.nan, np.inf, -np.inf
    expected[[0, 4, 8]] = np.nan
    assert_same(model.run_plan(x=x), expected)
