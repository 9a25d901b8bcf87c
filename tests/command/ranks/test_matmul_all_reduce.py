"""The step that sends chunks of a product while it computes the next."""

import json
from pathlib import Path

import numpy as np
import pytest

from models.example_inputs import hifloat8_all_reduce
from tests.command.codes import assert_close, assert_same, codes, normal, product, relative_error
from tests.command.model import assert_same_bits, collectives

EXAMPLE = Path(__file__).parents[3] / "models" / "hifloat8_all_reduce.onnxtxt"
FUSED = "p = MatMul(x, w) y = ai.tilefuse.AllReduce(p)"
# Of the two operands: ragged, one row, few columns, batched on either side, vectors, and empty on each axis.
SHAPES = [
    ((37, 70), (70, 203)),
    ((1, 300), (300, 517)),
    ((301, 9), (9, 3)),
    ((130, 20), (20, 900)),
    ((3, 11, 40), (40, 50)),
    ((5, 7, 12), (5, 12, 6)),
    ((2, 1, 6, 8), (3, 8, 70)),
    ((40,), (40, 90)),
    ((90, 40), (40,)),
    ((40,), (40,)),
    ((0, 8), (8, 40)),
    ((5, 0), (0, 40)),
    ((5, 8), (8, 0)),
]


def total(feeds, work):
    return np.asarray(sum(work(**feed) for feed in feeds))


def assert_near(actual, expected, dtype="float32"):
    if expected.size:
        assert_close(actual, expected, dtype)
    assert actual.shape == expected.shape


def products(build, random, ranks, dtype="float32"):
    """A model with each of SHAPES twice, by an input and by a weight; its feeds; and its outputs."""

    def operand(shape):
        # With a mean of 0, a lone dot product could cancel, and leave no size to measure its error by.
        return (normal(random, shape) + 0.5).astype(dtype)

    feeds, tensors, nodes, expected = [{} for _ in range(ranks)], {}, {}, []
    for i, (left, right) in enumerate(SHAPES):
        weight = tensors[f"w{i}"] = operand(right)
        for feed in feeds:
            feed[f"x{i}"], feed[f"v{i}"] = operand(left), operand(right)
        for name in f"v{i}", f"w{i}":
            nodes[f"y{name}"] = f"p{name} = MatMul(x{i}, {name}) y{name} = ai.tilefuse.AllReduce(p{name})"
            parts = [product(feed[f"x{i}"], feed.get(name, weight)) for feed in feeds]
            expected.append(np.asarray(sum(parts)))
    model = build(" ".join(nodes.values()), {**tensors, **feeds[0]}, " ".join(feeds[0]), " ".join(nodes))
    return model, feeds, expected


@pytest.mark.parametrize(
    ("ranks", "schedules"),
    [
        (2, ["0", "1", "2", "7 --threads 3", "256"]),
        (3, ["0", "3 --tile 5x16x128", "256 --threads 2"]),
        (8, ["4"]),
    ],
    ids=["2", "3", "8"],
)
def test_the_bits_depend_on_no_launcher_and_no_schedule(build, random, threads, mpirun, ranks, schedules):
    model, feeds, expected = products(build, random, ranks)
    separate = model.run_together(threads, feeds, "--no-fuse")
    for actual, one in zip(separate, expected):
        assert_near(actual, one)
    for schedule in schedules:
        assert_same_bits(model.run_together(threads, feeds, "--comm-turns", *schedule.split()), separate)
    assert_same_bits(model.run_together(mpirun, feeds, "--comm-turns", 5, "--repeat", 2), separate)


@pytest.mark.parametrize(
    ("dtype", "flags"), [("float16", []), ("bfloat16", []), ("float32", ["--split-k", 3])]
)
def test_half_types_and_parts_of_k(build, random, threads, dtype, flags):
    model, feeds, expected = products(build, random, 3, dtype)
    whole = model.run_together(threads, feeds, "--comm-turns", 1, *flags)
    for actual, one in zip(whole, expected):
        assert_near(actual, one, dtype)
    assert_same_bits(model.run_together(threads, feeds, "--comm-turns", 5, "--threads", 2, *flags), whole)


@pytest.mark.parametrize("turns", [0, 4])
@pytest.mark.parametrize("columns", [5, 150])
def test_epilogues_on_both_sides(build, random, threads, turns, columns):
    nodes = """p = MatMul(x, w)  scaled = Mul(p, rows)  biased = Add(scaled, before)
               sum = ai.tilefuse.AllReduce(biased)
               shifted = Add(sum, after)  relu = Relu(shifted)  y = Sub(own, relu)"""
    sizes = {"x": (2, 45, 33), "rows": (45, 1), "own": (2, 45, columns)}
    feeds = [{name: normal(random, shape) for name, shape in sizes.items()} for _ in range(3)]
    w, (before, after) = normal(random, (33, columns)), normal(random, (2, columns))
    model = build(nodes, {**feeds[0], "w": w, "before": before, "after": after}, "x rows own")
    (step,) = model.inspect("--comm-turns", turns)["steps"]
    assert step["op"] == "MatMulAllReduce"
    assert step["nodes"] == ["p", "scaled", "biased", "sum", "shifted", "relu", "y"]
    summed = total(feeds, lambda x, rows, own: product(x, w) * rows + before)
    for actual, feed in zip(model.run_ranks(threads, feeds, file="model.plan"), feeds):
        assert_close(actual, feed["own"] - np.maximum(summed + after, 0))


@pytest.mark.parametrize("turns", [1, 3])
def test_transposes_casts_and_other_ops(build, random, threads, turns):
    nodes = """g = Gemm<transA = 1, transB = 1, alpha = 0.5>(t, u, c)  gemm = ai.tilefuse.AllReduce(g)
               p0 = MatMul(x, w)  t0 = Transpose(p0)  before = ai.tilefuse.AllReduce(t0)
               p1 = MatMul(n, w)  s1 = ai.tilefuse.AllReduce(p1)  after = Transpose(s1)
               p2 = MatMul(w, t)  most = ai.tilefuse.AllReduce<op = "max">(p2)
               p3 = MatMul(x, t)  s3 = ai.tilefuse.AllReduce(p3)  flat = Reshape(s3, all)
               p4 = MatMul(n, t)  s4 = ai.tilefuse.AllReduce(p4)  half = Cast<to = 10>(s4)
               p5 = MatMul(x, u)  c5 = Cast<to = 3>(p5)  wrapped = ai.tilefuse.AllReduce(c5)"""

    def whole_numbers(*shape):
        return random.integers(-3, 4, shape).astype(np.float32)

    # Their products are exact, so that the casts round as NumPy's do.
    feeds = [
        {"x": whole_numbers(21, 70), "n": whole_numbers(21, 70), "t": whole_numbers(70, 50)} for _ in "abc"
    ]
    w, u, c = whole_numbers(70, 70), np.sign(whole_numbers(70, 70)), whole_numbers(70)
    tensors = {**feeds[0], "w": w, "u": u, "c": c, "all": np.int64([-1])}
    model = build(nodes, tensors, "x n t", "gemm before after most flat half wrapped")
    expected = [
        total(feeds, lambda x, n, t: t.T @ u.T / 2 + c),
        total(feeds, lambda x, n, t: (x @ w).T),
        total(feeds, lambda x, n, t: (n @ w).T),
        np.max([w @ feed["t"] for feed in feeds], axis=0),
        total(feeds, lambda x, n, t: x @ t).ravel(),
        total(feeds, lambda x, n, t: n @ t).astype(np.float16),
        total(feeds, lambda x, n, t: (x @ u).astype(np.int8)),
    ]
    for actual, one in zip(model.run_together(threads, feeds, "--comm-turns", turns), expected):
        assert_same(actual, one)


def test_what_others_read_is_not_fused_away(build, random, threads):
    nodes = """p = MatMul(x, w)  s = ai.tilefuse.AllReduce(p)  mine = Sub(s, p)
               q = MatMul(x, v)  sum = ai.tilefuse.AllReduce(q)  relu = Relu(sum)"""
    parts, (w, v) = normal(random, (3, 6, 24)), normal(random, (2, 24, 40))
    model = build(nodes, {"x": parts[0], "w": w, "v": v}, "x", "mine sum relu")
    x = parts.astype(np.float64).sum(axis=0)
    for (mine, summed, relu), own in zip(model.run_ranks(threads, [{"x": x} for x in parts]), parts):
        assert_close(mine, product(x - own, w))
        assert_close(summed, product(x, v))
        assert_same(relu, np.maximum(summed, 0))


def test_nan_and_infinity_from_one_rank_reach_all(build, random, threads):
    parts, w = normal(random, (3, 5, 16)), np.abs(normal(random, (16, 100)))
    parts[0, 0, 3], parts[1, 1, 0], parts[1:, 2, 15] = np.nan, np.inf, [np.inf, -np.inf]
    y = build(FUSED, {"x": parts[0], "w": w}).run_together(threads, [{"x": x} for x in parts])
    assert_same(y[:3], np.float32([[np.nan], [np.inf], [np.nan]]).repeat(100, axis=1))
    assert np.isfinite(y[3:]).all()


def test_one_plan_takes_any_rows_and_a_row_keeps_its_bits(build, random, threads):
    parts, w = normal(random, (3, 140, 60)), normal(random, (60, 200))
    model = build(FUSED, {"x": parts[0], "w": w}, shapes={"x": ["rows", 60]})
    model.compile()
    y = model.run_together(threads, [{"x": x} for x in parts], file="model.plan")
    assert_close(y, product(parts, w).sum(axis=0))
    for rows in 0, 1, 7:
        assert_same_bits(
            model.run_together(threads, [{"x": x[:rows]} for x in parts], file="model.plan"), y[:rows]
        )
    assert_close(model.run_plan(), product(parts[0], w))


@pytest.mark.parametrize(
    "flags",
    [
        *([format] for format in ["int8", "int4", "mxfp4", "nvfp4", "mxfp8", "fp8", "hifloat8", "bf16"]),
        ["int8", "--activations", "int8"],
        ["int4", "--activations", "int8", "--split-k", 2],
        ["mxfp4", "--activations", "int8", "--tile", "4x48x64"],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_quantized_weights(build, random, threads, flags):
    parts, w = normal(random, (3, 9, 150)), normal(random, (150, 300))
    tensors, flags = {"x": parts[0], "w": w}, ["--quantize", *flags]
    alone = build("y = MatMul(x, w)", tensors)
    alone.compile(*flags)
    expected = sum(alone.run_plan(x=x) for x in parts)
    assert relative_error(expected, product(parts, w).sum(axis=0)) < 0.12
    model = build(FUSED, tensors)
    for turns in 1, 7:
        assert [step["op"] for step in model.inspect(*flags, "--comm-turns", turns)["steps"]] == [
            "MatMulAllReduce"
        ]
        assert_same_bits(model.run_together(threads, [{"x": x} for x in parts], file="model.plan"), expected)


@pytest.mark.parametrize("turns", [1, 3])
def test_integer_products_sum_exactly(build, random, threads, turns):
    nodes = """p = MatMulInteger(x, w, zero)  y = ai.tilefuse.AllReduce(p)
               q = MatMulInteger(x, v)  s = ai.tilefuse.AllReduce(q)
               f = Cast<to = 1>(s)  z = Mul(f, scale)"""
    # The sums pass 2^24, where float32 would drop bits.
    parts, (w, v) = codes(random, (3, 11, 700), "uint8") | 128, codes(random, (2, 700, 75), "int8") | 64
    w, v, scale = np.abs(w), np.abs(v), normal(random, 75)
    model = build(nodes, {"x": parts[0], "w": w, "v": v, "zero": np.uint8(3), "scale": scale}, "x", "y z")
    assert collectives(model.inspect("--comm-turns", turns)) == ["MatMulAllReduce"] * 2
    y, z = model.run_together(threads, [{"x": x} for x in parts], file="model.plan")
    assert_same(y, ((parts.astype(np.int32) - 3) @ w).sum(axis=0, dtype=np.int32))
    assert_same(z, (parts.astype(np.int32) @ v).sum(axis=0).astype(np.float32) * scale)


def test_a_model_sharded_by_its_author_has_a_file_for_each_rank(build, random, launcher, tmp_path):
    x, up, down = normal(random, (6, 32)), normal(random, (32, 100)), normal(random, (100, 80))
    for rank, shard in enumerate([slice(0, 50), slice(50, 57), slice(57, 100)]):
        nodes = "h = MatMul(x, up) r = Relu(h) p = MatMul(r, down) y = com.microsoft.AllReduce(p)"
        model = build(nodes, {"x": x, "up": up[:, shard], "down": down[shard]})
        assert collectives(model.inspect()) == ["MatMulAllReduce"]
        (tmp_path / "model.plan").rename(tmp_path / f"shard{rank}.plan")
    y = model.run_together(launcher, [{}] * 3, file="shard{rank}.plan")
    assert_close(y, product(np.maximum(product(x, up), 0), down))


def test_the_hifloat8_example_is_one_step_and_matches_numpy(tilefuse, launcher, tmp_path):
    (step,) = json.loads(tilefuse("inspect", EXAMPLE, "--json").stdout)["steps"]
    assert step["op"] == "MatMulAllReduce"
    assert set(step["nodes"]) == {"dequantize_a", "dequantize_b", "matmul", "sum"}
    ranks = hifloat8_all_reduce()
    for rank, inputs in enumerate(ranks):
        inputs.save(tmp_path / str(rank))
    files = [f"--input={name}={{rank}}/{name}.pb" for name in ranks[0].quantized]
    launcher(8, "run", EXAMPLE, *files, "-o", "{rank}")
    expected = sum(inputs.expected() for inputs in ranks)
    for rank in range(8):
        assert_close(np.load(tmp_path / str(rank) / "y.npy"), expected)


def test_no_fuse_keeps_the_two_steps_apart(build, random):
    model = build(FUSED, {"x": normal(random, (2, 8)), "w": normal(random, (8, 8))})
    assert [step["op"] for step in model.inspect("--no-fuse")["steps"]] == ["MatMul", "AllReduce"]


@pytest.mark.parametrize("turns", [-1, 257, "many"])
def test_a_bad_number_of_turns_gives_status_2(build, random, turns):
    model = build(FUSED, {"x": normal(random, (2, 8)), "w": normal(random, (8, 8))})
    assert "--comm-turns" in model.refusal("--comm-turns", turns, status=2)


def test_an_exact_integer_sum_is_scaled_in_the_same_step(build, random, threads):
    xs = random.integers(0, 256, (3, 5, 64), np.uint8)
    tensors = {"x": xs[0], "w": random.integers(-128, 128, (64, 20), np.int8), "scale": np.float32(0.25)}
    nodes = "p = MatMulInteger(x, w) s = ai.tilefuse.AllReduce(p) f = Cast<to = 1>(s) y = Mul(f, scale)"
    model = build(nodes, tensors)
    assert [step["op"] for step in model.inspect()["steps"]] == ["MatMulAllReduce"]
    expected = (xs.sum(0, np.int32) @ tensors["w"]).astype(np.float32) / 4
    assert_same_bits(model.run_together(threads, [{"x": x} for x in xs]), expected)
