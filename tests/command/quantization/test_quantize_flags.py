"""--quantize, --block-size and --exclude. A product with the identity shows the weight that a plan holds."""

import json
import re

import numpy as np
import pytest

from tests.command.codes import assert_close, assert_same, normal, product, relative_error

# Bits for each weight, scales included, and the most that normal weights may lose. A bound is a little
# above what rounding to the format's grid loses.
FORMATS = {
    "int8": (8.5, 0.006),
    "int6": (6.5, 0.023),
    "int5": (5.5, 0.045),
    "int4": (4.5, 0.09),
    "int3": (3.5, 0.18),
    "mxfp4": (4.25, 0.12),
    "nvfp4": (4.5, 0.1),
    "mxfp8": (8.25, 0.03),
    "fp8": (8, 0.03),
    "hifloat8": (8, 0.03),
    "bf16": (16, 0.002),
}


def identity_times(build, w):
    return build("y = MatMul(x, w)", {"x": np.eye(w.shape[-2], dtype=w.dtype), "w": w})


@pytest.mark.parametrize("format", FORMATS)
def test_error_size_and_report(build, random, format):
    bits, most_error = FORMATS[format]
    w = normal(random, (256, 512))
    model = identity_times(build, w)
    report = model.compile("--quantize", format)
    error = relative_error(model.run_plan(), w)
    assert most_error / 2 < error < most_error
    plan = model.plan_bytes()
    assert 0 < len(plan) - w.size * bits / 8 < 8192

    sizes = re.search(rf"1 weight to {format}: (\S+) kB before, (\S+) kB after", report)
    assert [1000 * float(size) for size in sizes.groups()] == pytest.approx(
        [w.nbytes, w.size * bits / 8], abs=100
    )
    assert float(re.search(rf"(\S+) +{format} +\[256, 512\] +y", report)[1]) == pytest.approx(error, rel=0.01)
    model.compile("--quantize", format)
    assert model.plan_bytes() == plan


@pytest.mark.parametrize("format", FORMATS)
def test_batches_of_odd_size_with_blocks_of_zeros(build, random, format):
    w = normal(random, (3, 131, 37))
    w[0, :32] = w[1] = w[2, :, 5] = 0
    model = identity_times(build, w)
    held = model.run("--quantize", format)
    assert 0 < relative_error(held, w) < FORMATS[format][1]
    assert not held[w == 0].any()


@pytest.mark.parametrize("format", FORMATS)
def test_a_float16_model_stays_float16(build, random, format):
    w = (normal(random, (70, 50)) / 50).astype(np.float16)
    held = identity_times(build, w).run("--quantize", format)
    assert held.dtype == np.float16
    assert relative_error(held, w) < FORMATS[format][1]
    assert (held == w).all() == (format == "bf16")


@pytest.mark.parametrize("format", FORMATS)
def test_tiny_huge_and_zero_weights(build, random, format):
    weights = {
        f"w{i}": normal(random, (64, 40)) * np.float32(size) for i, size in enumerate([1e-25, 1e25, 0])
    }
    nodes = " ".join(f"y{i} = MatMul(x, w{i})" for i in range(3))
    model = build(nodes, {"x": np.eye(64, dtype=np.float32), **weights}, "x", "y0 y1 y2")
    tiny, huge, zero = model.run("--quantize", format)
    assert relative_error(tiny, weights["w0"]) < FORMATS[format][1]
    assert relative_error(huge, weights["w1"]) < FORMATS[format][1]
    assert not zero.any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_largest_weight_does_not_round_to_infinity(build, random, format, dtype):
    w = normal(random, (32, 4), dtype)
    w[0, 0] = np.finfo(dtype).max
    assert np.isfinite(identity_times(build, w).run("--quantize", format)).all()


def test_bf16_is_the_nearest_bfloat16(build, random):
    w = normal(random, (33, 17))
    assert_same(identity_times(build, w).run("--quantize", "bf16"), w.astype("bfloat16").astype(np.float32))


@pytest.mark.parametrize(("format", "value"), [("int4", np.nan), ("fp8", np.inf), ("bf16", np.nan)])
def test_a_weight_that_is_not_finite_is_refused(build, random, format, value):
    w = normal(random, (40, 8))
    w[39, 7] = value
    message = build("[culprit] y = MatMul(x, w)", {"x": normal(random, (1, 40)), "w": w}).refusal(
        "--quantize", format
    )
    assert "culprit" in message
    assert "NaN" in message


def test_a_run_time_weight_is_left_alone(build, random):
    x, w = normal(random, (3, 64)), normal(random, (64, 8))
    model = build("y = MatMul(x, w)", {"x": x, "w": w}, "x w")
    assert "Quantized nothing" in model.compile("--quantize", "int4")
    assert_close(model.run_plan(), product(x, w))


@pytest.mark.parametrize(
    ("format", "size"), [("int4", 8), ("int8", 21), ("int8", 64), ("fp8", 16), ("mxfp4", 16)]
)
def test_an_outlier_spoils_only_its_own_block(build, random, format, size):
    w = normal(random, (100, 40))
    w[0, 0] = 1e9
    held = identity_times(build, w).run("--quantize", format, "--block-size", size, "--rounding", "nearest")
    is_spoiled = np.zeros(w.shape, bool)
    is_spoiled[:size, : size if format == "fp8" else 1] = True
    assert np.count_nonzero(held[is_spoiled]) == 1
    assert np.abs(held - w)[~is_spoiled].max() < 1


@pytest.mark.parametrize(
    ("flags", "status", "word"),
    [
        (["--quantize", "int7"], 2, "int7"),
        (["--quantize", "int4", "--rounding", "up"], 2, "nearest"),
        (["--quantize", "fp8", "--rounding", "calibrated"], 1, "fp8"),
        (["--quantize", "auto"], 1, "size"),
        (["--quantize", "auto", "--size", "1MB", "--bits", 4], 1, "either"),
        (["--quantize", "auto", "--size", "ninety"], 2, "90MB"),
        (["--quantize", "auto", "--size", "90 parsecs"], 2, "90MB"),
        (["--quantize", "auto", "--size", "10B"], 1, "smallest plan"),
        (["--quantize", "auto", "--bits", 2], 1, "at least"),
        (["--quantize", "auto", "--bits", "nan"], 1, "bits"),
        (["--quantize", "int4", "--size", "1MB"], 1, "'auto'"),
        (["--quantize", "int4", "--block-size", -1], 2, "--block-size"),
        (["--quantize", "bf16", "--block-size", 8], 1, "block size"),
        (["--block-size", 8], 1, "block size"),
        (["--activations", "int4"], 2, "int4"),
        (["--quantize", "int4", "--exclude", "nothing*"], 1, "nothing*"),
    ],
)
def test_bad_flags(build, random, flags, status, word):
    assert word in identity_times(build, normal(random, (8, 8))).refusal(*flags, status=status)


LAYERS = ["/layer.1/up/MatMul", "/layer.10/up/MatMul", "/layer.10/down/MatMul", "head"]


def layers(build, weights):
    nodes = " ".join(f'["{name}"] y{i} = MatMul(x, w{i})' for i, name in enumerate(LAYERS))
    tensors = {"x": np.eye(32, dtype=np.float32), **{f"w{i}": w for i, w in enumerate(weights)}}
    return build(nodes, tensors, "x", "y0 y1 y2 y3")


@pytest.mark.parametrize(
    ("patterns", "excluded"),
    [
        (["head"], [3]),
        (["/layer.10/up/MatMul"], [1]),
        (["layer.1"], [0]),
        (["layer.1*"], [0, 1, 2]),
        (["up"], [0, 1]),
        (["layer.1?/down", "h[a-e]ad"], [2, 3]),
    ],
)
def test_excluded_nodes_keep_their_weights(build, random, patterns, excluded):
    weights = normal(random, (4, 32, 8))
    held = layers(build, weights).run("--quantize", "int4", *(f"--exclude={pattern}" for pattern in patterns))
    assert [i for i in range(4) if (held[i] == weights[i]).all()] == excluded


def test_a_fragment_of_a_name_is_no_match(build, random):
    message = layers(build, normal(random, (4, 32, 8))).refusal("--quantize", "int4", "--exclude", "layer")
    assert "'layer'" in message
    assert LAYERS[0] in message


def test_the_report_puts_the_worst_layer_first(build, random):
    weights = normal(random, (4, 32, 8))
    model = layers(build, weights)
    report = model.compile("--quantize", "int4")
    errors = dict(zip(LAYERS, map(relative_error, model.run_plan(), weights)))
    assert sorted(LAYERS, key=report.index) == sorted(LAYERS, key=errors.get, reverse=True)


@pytest.mark.parametrize(
    ("format", "flags"),
    [("int4", []), ("nvfp4", []), ("fp8", []), ("bf16", []), ("int8", ["--activations", "int8"])],
)
def test_a_tied_embedding_is_stored_once(build, random, format, flags):
    bits, most_error = FORMATS[format]
    table, x = normal(random, (1024, 128)), np.arange(0, 1024, 9)
    model = build(
        "h = Gather(table, x) y = MatMul(h, head)", {"x": x, "table": table, "head": table.T}, "x", "h y"
    )
    report = model.inspect("--quantize", format, *flags)
    assert [step["op"] for step in report["steps"] if step["op"] != "Elementwise"] == ["Lookup", "MatMul"]
    assert len(model.plan_bytes()) < table.size * bits / 8 + 8192
    h, y = model.run_plan()
    assert relative_error(h, table[x]) < most_error
    assert relative_error(y, product(table[x], table.T)) < 2 * most_error


def test_an_embedding_that_differs_from_the_head_is_not_tied(build, random):
    table, x = normal(random, (50, 32)), np.array([49, 0])
    head = table.T.copy()
    head[-1, -1] += 1
    model = build(
        "h = Gather(table, x) y = MatMul(h, head)", {"x": x, "table": table, "head": head}, "x", "h y"
    )
    assert_same(model.run("--quantize", "int4")[0], table[x])


@pytest.mark.parametrize("format", ["int8", "int5", "int4", "nvfp4"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_table_of_embeddings_is_quantized(build, random, format, dtype):
    bits, most_error = FORMATS[format]
    table, x = normal(random, (1000, 72), dtype), np.array([[999, 0, -3], [17, 17, 500]])
    model = build("y = Gather(table, x)", {"x": x, "table": table})
    assert model.inspect("--quantize", format)["weight_bytes"] < 1.4 * table.size * bits / 8
    assert 0 < relative_error(model.run_plan(), table[x]) < 1.2 * most_error


def test_a_table_of_factors_or_one_tied_to_an_excluded_head_stays(build, random):
    table, x, z = normal(random, (1000, 32)), np.arange(5), normal(random, (5, 32))
    model = build("c = Gather(table, x) y = Mul(c, z)", {"x": x, "z": z, "table": table}, "x z")
    assert_same(model.run("--quantize", "int4"), table[x] * z)
    model = build(
        "h = Gather(table, x) y = MatMul(h, head)", {"x": x, "table": table, "head": table.T}, "x", "h y"
    )
    assert_same(model.run("--quantize", "int4", "--exclude", "y")[0], table[x])


@pytest.mark.parametrize("format", ["int3", "int5", "int6"])
@pytest.mark.parametrize(("depth", "block"), [(256, 32), (203, 32), (200, 8), (203, 24), (300, 128)])
def test_odd_widths_hold_their_grid_on_every_path(
    build, random, monkeypatch, instruction_sets, format, depth, block
):
    # Each block holds its most negative code, so the format is exact. So are small whole activations in int8.
    half = 2 ** (int(format[3:]) - 1)
    w = random.integers(-half, half, (depth, 37)).astype(np.float32)
    w[::block] = -half
    x = random.integers(-127, 128, (27, depth)).astype(np.float32)
    x[:, ::8] = 127
    model = build("y = MatMul(x, w)", {"x": x, "w": w}, shapes={"x": ["rows", depth]})
    for flags in "", "--activations int8", "--split-k 3", "--activations int8 --split-k 3 --tile 8x16x40":
        model.compile("--quantize", format, "--block-size", block, *flags.split())
        for name in instruction_sets[0], instruction_sets[-1]:
            monkeypatch.setenv("TILEFUSE_ISA", name)
            for rows in 1, 3, 27:
                assert_same(model.run_plan(x=x[:rows]), x[:rows] @ w)


def test_a_weight_on_the_left_has_its_blocks_along_k(build, random):
    # Rows of very different sizes would swamp each other in blocks that ran down the columns.
    w, x = (
        normal(random, (64, 256)) * np.float32(4) ** np.arange(-32, 32, dtype=np.float32)[:, None],
        normal(random, (256, 40)),
    )
    model = build("y = MatMul(w, x)", {"x": x, "w": w})
    assert model.inspect("--quantize", "int8")["weight_bytes"] < 1.1 * w.size
    assert max(map(relative_error, model.run_plan(), product(w, x))) < 0.01


def test_an_outlier_among_int8_activations_leaves_its_neighbours_their_precision(build, random):
    x, w = normal(random, (9, 75)), normal(random, (75, 64))
    x[:, 7], w[7] = 60, 0
    model = build("y = MatMul(x, w)", {"x": x, "w": w})
    flags = ["--quantize", "int8", "--activations", "int8"]
    assert "rotated=1" in model.inspect(*flags)["steps"][0]["attributes"]
    # Unrotated, the steps of 60 / 127 in one block of the three would cost 0.09.
    assert relative_error(model.run_plan(), product(x, w)) < 0.05


def test_a_plan_keeps_its_bfloat16_activations_on_every_instruction_set(
    build, tilefuse, random, monkeypatch, instruction_sets
):
    x, w = normal(random, (9, 96)), normal(random, (96, 40))
    model = build("y = MatMul(x, w)", {"x": x, "w": w})
    model.compile("--quantize", "bf16", "--activations", "bf16")
    expected = product(*(operand.astype("bfloat16").astype(np.float32) for operand in (x, w)))
    for name in instruction_sets:
        monkeypatch.setenv("TILEFUSE_ISA", name)
        assert_close(model.run_plan(), expected)
        # Without --verify, the kernel must be chosen with no weight in memory.
        [step] = json.loads(tilefuse("inspect", "model.plan", "--json").stdout)["steps"]
        assert step["tile"].endswith("x96, bfloat16" if name == "avx512bf16" else "x96")


def test_explain_says_why_activations_are_not_bfloat16(build, random):
    model = identity_times(build, normal(random, (32, 32)))
    report = model.compile("--quantize", "int8", "--activations", "bf16", "--explain")
    assert "it multiplies float32 by int8" in report


@pytest.mark.parametrize("flags", ["--quantize int4", "--activations int8", "--activations bf16"])
def test_the_reference_run_refuses_to_quantize(build, random, flags):
    model = build("y = MatMul(x, w)", {"x": normal(random, (2, 32)), "w": normal(random, (32, 2))})
    assert "cannot quantize" in model.refusal("--reference", *flags.split())
