"""Calibrated rounding, `--calibration` and `--quantize auto`, on models of a few layers."""

import os
import re

import numpy as np
import pytest

from tests.command.codes import assert_same, normal, relative_error
from tests.command.quantization.calibrated import calibrated

DEPTH = 128
ROWS = {"x": ["rows", DEPTH]}
SAMPLES = "--calibration", "samples.npz"


@pytest.fixture
def draw(random, tmp_path):
    """Draws rows whose channels are correlated and of different sizes, and saves some as the samples."""
    mixing = normal(random, (DEPTH, DEPTH)) / np.arange(1, DEPTH + 1, dtype=np.float32)[:, None] ** 0.75
    mixing *= np.exp(normal(random, DEPTH))

    def draw(rows):
        return normal(random, (rows, DEPTH)) @ mixing

    np.savez(tmp_path / "samples.npz", x=draw(4096))
    return draw


def chain(build, x, weights, activation="Tanh"):
    names = ["x", *(f"h{i}" for i in range(1, len(weights))), "y"]
    nodes = [
        f"[layer{i}] p{i} = MatMul({names[i]}, w{i}) {names[i + 1]} = {activation}(p{i})"
        for i in range(len(weights))
    ]
    return build(" ".join(nodes), {"x": x, **{f"w{i}": w for i, w in enumerate(weights)}}, shapes=ROWS)


@pytest.mark.parametrize("bits", [3, 4, 6])
def test_it_loses_what_the_numpy_version_does(build, random, draw, bits):
    x, w = draw(2000), normal(random, (DEPTH, 300)) * np.exp(normal(random, (DEPTH, 1)) / 2)
    model = chain(build, x, [w], "Identity")
    error = relative_error(model.run("--quantize", f"int{bits}", *SAMPLES), x @ w)
    assert error == pytest.approx(relative_error(x @ calibrated(w, draw(2048), bits), x @ w), rel=0.03)


@pytest.mark.parametrize("format", ["int3", "int4", "int5", "int6", "int8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("activations", ["float", "int8"])
def test_it_beats_rounding_to_nearest(build, random, draw, format, activations):
    x, w = draw(500), normal(random, (DEPTH, 75))
    model, flags = chain(build, x, [w], "Identity"), ["--quantize", format, "--activations", activations]
    nearest = relative_error(model.run(*flags, "--rounding", "nearest"), x @ w)
    # There the activations' own rounding is as large an error.
    most = 0.8 if (format, activations) == ("int8", "int8") else 0.45
    assert relative_error(model.run(*flags, *SAMPLES), x @ w) < most * nearest


@pytest.mark.parametrize("spread", [0, 1, 3])
def test_without_samples_the_error_is_the_same_for_channels_of_any_size(build, random, spread):
    sizes = np.exp(spread * normal(random, DEPTH)).clip(1e-3, 30)
    x, w = normal(random, (200, DEPTH)), normal(random, (DEPTH, 200)) * sizes[:, None]
    w[9] = 0
    model = chain(build, x, [w], "Identity")
    assert "--calibration" in model.compile("--quantize", "int4")
    for inputs in x, x / sizes, x * np.where(np.arange(DEPTH) == 9, 1000, 1).astype(np.float32):
        assert relative_error(model.run_plan(x=inputs), inputs @ w) < 0.085


@pytest.mark.parametrize("rows", [4, 80, 150, 400])
def test_few_rows_do_no_harm(build, random, tmp_path, rows):
    x, w = normal(random, (500, DEPTH)), normal(random, (DEPTH, 200))
    np.savez(tmp_path / "samples.npz", x=normal(random, (rows, DEPTH)))
    model = chain(build, x, [w], "Identity")
    nearest = relative_error(model.run("--quantize", "int4", "--rounding", "nearest"), x @ w)
    assert relative_error(model.run("--quantize", "int4", *SAMPLES), x @ w) < 1.02 * nearest


def test_a_batch_is_split_beside_inputs_of_other_shapes(build, random, draw, tmp_path):
    nodes = "p = MatMul(x, w)  u = Unsqueeze(t, last)  q = Mul(p, u)  r = Mul(q, s)  y = Add(r, mask)"
    mask = np.where(np.arange(16) == 3, -np.inf, 0).astype(np.float32)
    inputs = {"x": draw(600), "t": normal(random, 600), "s": np.array(2, np.float32), "mask": mask}
    tensors = {**inputs, "w": normal(random, (DEPTH, 16)), "last": np.array([1])}
    model = build(nodes, tensors, "x t s mask", shapes={**ROWS, "t": ["others"]})
    np.savez(tmp_path / "samples.npz", **inputs)
    assert re.search(
        r"on 75 rows of the samples: mean cosine 0\.999", model.compile("--quantize", "int4", *SAMPLES)
    )


def test_compare_refuses_the_plan_of_another_model(build, tilefuse, random, draw):
    chain(build, draw(1), [normal(random, (DEPTH, 8))]).compile()
    chain(build, draw(1), [normal(random, (DEPTH, 9))])
    assert (
        "not compiled from it"
        in tilefuse("compare", "model.onnx", "model.plan", "--samples", "samples.npz", status=1).stderr
    )


def test_a_size_is_checked_even_if_nothing_can_shrink(build):
    model = build("y = Neg(x)", {"x": np.ones(3, np.float32)})
    assert "smallest plan" in model.refusal("--quantize", "auto", "--size", "10B")


def test_a_column_of_outliers_does_not_cost_the_others(build, random):
    x, w = normal(random, (200, DEPTH)), normal(random, (DEPTH, 100))
    w[5, 1] = 1e6
    assert (
        relative_error(chain(build, x, [w], "Identity").run("--quantize", "int4")[:, 2:], (x @ w)[:, 2:])
        < 0.1
    )


def test_weights_that_the_format_holds_stay_exact(build, random, draw):
    w = random.integers(-8, 8, (DEPTH, 40)).astype(np.float32)
    w[::32] = -8
    assert_same(
        chain(build, np.eye(DEPTH, dtype=np.float32), [w], "Identity").run("--quantize", "int4", *SAMPLES), w
    )


def test_a_layer_makes_up_for_the_one_before_it(build, random, draw):
    # The wide layer's errors fill more directions than its inputs do, so the next can filter them out.
    x, first, second = draw(1000), normal(random, (DEPTH, 512)), normal(random, (512, 256))
    samples = draw(4096)
    apart = x @ calibrated(first, samples, 4) @ calibrated(second, samples @ first, 4)
    together = chain(build, x, [first, second], "Identity").run("--quantize", "int4", *SAMPLES)
    assert relative_error(together, x @ first @ second) < 0.8 * relative_error(apart, x @ first @ second)


def test_the_report_is_of_samples_that_were_held_out(build, random, draw):
    x, weights = draw(2000), normal(random, (2, DEPTH, DEPTH)) / 16
    model = chain(build, x, weights)
    reported = re.search(
        r"mean cosine (\S+), relative error (\S+)", model.compile("--quantize", "int4", *SAMPLES)
    )
    exact, y = np.tanh(np.tanh(x @ weights[0]) @ weights[1]), model.run_plan()
    cosines = (exact * y).sum(axis=1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(y, axis=1)
    assert 1 - float(reported[1]) == pytest.approx(1 - cosines.mean(), rel=0.2)
    assert float(reported[2]) == pytest.approx(relative_error(y, exact), rel=0.1)


@pytest.mark.parametrize("flags", ["--quantize int4", "--quantize auto --bits 5"])
def test_any_number_of_threads_gives_the_same_plan(build, tilefuse, random, draw, flags):
    model = chain(build, draw(1), [normal(random, (DEPTH, 700)) / 16, normal(random, (700, 200)) / 16])
    model.compile(*flags.split(), *SAMPLES)
    plan, one_core = model.plan_bytes(), {min(os.sched_getaffinity(0))}
    words = "compile", "model.onnx", "-o", "model.plan", *flags.split(), *SAMPLES
    tilefuse(*words, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert model.plan_bytes() == plan


@pytest.mark.parametrize("dead", [slice(3, 4), slice(0, 100), slice(None)])
def test_channels_that_never_fired_still_work(build, random, tmp_path, dead):
    x, w, samples = normal(random, (100, DEPTH)), normal(random, (DEPTH, 64)), normal(random, (1000, DEPTH))
    samples[:, dead] = w[7] = 0
    np.savez(tmp_path / "samples.npz", x=samples)
    assert relative_error(chain(build, x, [w], "Identity").run("--quantize", "int4", *SAMPLES), x @ w) < 0.25


def test_a_float16_model_takes_float64_samples_from_a_folder(build, random, draw, tmp_path):
    x, w = draw(100).astype(np.float16), normal(random, (DEPTH, 50), np.float16)
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples" / "._0.npz").write_bytes(b"what macOS leaves")
    for number in range(5):
        np.savez(tmp_path / "samples" / f"{number}.npz", draw(200).astype(np.float64))
    y = chain(build, x, [w], "Identity").run("--quantize", "int4", "--calibration", "samples")
    assert y.dtype == np.float16
    assert relative_error(y, x.astype(float) @ w) < 0.04


def test_sizes_that_are_formulas_or_depend_on_the_data(build, random, draw):
    nodes = """twice = Concat<axis = 0>(x, x)  p = MatMul(twice, v)
        lead = Gather<axis = 1>(twice, zero)  is_kept = Greater(lead, nought)
        kept = Compress<axis = 0>(p, is_kept)  y = MatMul(kept, w)"""
    x, (v, w) = draw(50), normal(random, (2, DEPTH, DEPTH))
    model = build(nodes, {"x": x, "v": v, "w": w, "zero": np.array(0), "nought": np.float32(0)}, shapes=ROWS)
    exact = model.run()
    nearest = relative_error(model.run("--quantize", "int4", "--rounding", "nearest"), exact)
    assert relative_error(model.run("--quantize", "int4", *SAMPLES), exact) < nearest / 2


def with_nan():
    x = np.ones((8, DEPTH), np.float32)
    x[5, 3] = np.nan
    return x


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"z": np.ones((8, DEPTH), np.float32)}, "no input 'z'; its inputs are 'x'"),
        ({}, "input 'x' is missing"),
        (
            {"x": np.ones((8, 5), np.float32)},
            "input 'x' is float32[1, 5], but the model takes float32[rows, 128]",
        ),
        ({"x": np.ones((8, 2, DEPTH), np.float32)}, "but the model takes"),
        ({"x": np.ones((0, DEPTH), np.float32)}, "but the model takes"),
        ({"x": np.ones((8, DEPTH), np.int64)}, "is int64[8, 128], but the model takes float32"),
        ({"x": with_nan()}, "input 'x' holds NaN"),
        ({"x": np.full((8, DEPTH), 1e300)}, "no finite float32"),
        ({"x": np.ones((3, DEPTH), np.float32)}, "at least 4 samples, but has 3"),
    ],
)
def test_bad_samples_are_refused(build, random, tmp_path, arrays, words):
    np.savez(tmp_path / "samples.npz", **arrays)
    model = chain(build, normal(random, (1, DEPTH)), [normal(random, (DEPTH, 8))])
    assert words in model.refusal("--quantize", "int4", *SAMPLES)


def test_bad_paths_are_refused(build, random, draw, tmp_path):
    model = chain(build, draw(1), [normal(random, (DEPTH, 8))])
    (tmp_path / "empty").mkdir()
    for path, words in ("absent.npz", "does not exist"), ("empty", "no .npz file"), ("model.onnx", "damaged"):
        assert words in model.refusal("--quantize", "int4", "--calibration", path)
    assert "need a weight format" in model.refusal(*SAMPLES)


def two_branches(build, random, draw):
    """The second counts sixteen times as much."""
    v, w = normal(random, (2, DEPTH, 512))
    nodes = "n = Neg(x) [slight] p = MatMul(n, v) [weighty] q = MatMul(x, w) r = Mul(q, k) y = Add(p, r)"
    return build(nodes, {"x": draw(300), "v": v, "w": w, "k": np.float32(16)}, shapes=ROWS)


def test_auto_spends_the_bits_where_they_count(build, random, draw):
    model = two_branches(build, random, draw)
    report = model.compile("--quantize", "auto", "--bits", 5, *SAMPLES)
    assert re.search(r"int3 +\[128, 512\] +slight", report)
    assert re.search(r"int6 +\[128, 512\] +weighty", report)
    exact = model.run()
    assert relative_error(model.run_plan(), exact) < relative_error(
        model.run("--quantize", "int5", *SAMPLES), exact
    )


@pytest.mark.parametrize(
    "flags", [SAMPLES, (), ("--rounding", "nearest"), ("--tensor-parallel", 2, *SAMPLES)]
)
def test_auto_fills_the_size_but_never_exceeds_it(build, random, draw, flags):
    model, one_more_bit = two_branches(build, random, draw), DEPTH * 512 // 8
    for kilobytes in 66, 75, 83, 100:
        model.compile("--quantize", "auto", "--size", f"{kilobytes}kB", *flags)
        assert 0 <= 1000 * kilobytes - len(model.plan_bytes()) < 2 * one_more_bit


def test_convolutions_get_static_int8(build, random, tmp_path):
    nodes = """a = Conv<pads = [1, 1, 1, 1]>(x, stem)  r = Relu(a)
        m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        b = Conv<pads = [1, 1, 1, 1]>(m, wide)  n = BatchNormalization(b, gain, shift, shift, gain)
        c = Conv<pads = [1, 1, 1, 1], group = 16>(n, each)  s = Add(c, m)  t = Relu(s)  y = Conv(t, last)"""
    shapes = {
        "stem": (16, 3, 3, 3),
        "wide": (16, 16, 3, 3),
        "each": (16, 1, 3, 3),
        "last": (24, 16, 1, 1),
        "shift": (16,),
    }
    tensors = {name: normal(random, shape) / 4 for name, shape in shapes.items()}
    tensors |= {"x": normal(random, (2, 3, 20, 20)), "gain": np.exp(normal(random, 16) / 2)}
    model = build(nodes, tensors, shapes={"x": ["batch", 3, 20, 20]})
    np.savez(tmp_path / "samples.npz", x=normal(random, (32, 3, 20, 20)))
    steps = model.inspect("--quantize", "int8", *SAMPLES)["steps"]
    inputs = [step["inputs"][0]["type"] for step in steps if step["op"] in ("Conv", "Pool")]
    assert [kind.partition("[")[0] for kind in inputs] == ["float32", *["uint8"] * 5]
    exact = model.run()
    assert 0 < relative_error(model.run_plan(), exact) < 0.03
    assert_same(model.run("--quantize", "int8", "--activations", "float", *SAMPLES), exact)
