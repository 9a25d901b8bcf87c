"""--tensor-parallel on float MLPs, what it leaves whole, and the verbs on its plans."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.command.codes import assert_close, assert_same, normal, product
from tests.command.model import assert_same_bits, collectives
from tests.command.sharding import (
    GATHER,
    REDUCE,
    assert_matches,
    assert_shared_out,
    reference,
    replicated,
    shard,
    weight,
)

WIDTH = 64
PLAIN = "h = MatMul(x, up) r = Relu(h) y = MatMul(r, down)"
# Each has one matmul to reduce. `both` is as wide as `up` and `gate` together.
MLPS = {
    "biases and a residual": """h = MatMul(x, up)  b = Add(h, inner)  g = Gelu(b)
        p = MatMul(g, down)  q = Add(p, outer)  y = Add(q, x)""",
    "gated": """g = MatMul(x, gate)  s = Sigmoid(g)  a = Mul(g, s)  u = MatMul(x, up)  h = Mul(a, u)
        y = MatMul(h, down)""",
    "gate and up in one weight": """b = MatMul(x, both)  g, u = Split<axis = -1, num_outputs = 2>(b)
        a = Tanh(g)  h = Mul(a, u)  y = MatMul(h, down)""",
    "gemm": """f = Flatten<axis = 2>(x)  h = Gemm<transB = 1>(f, up_t, inner)  r = Relu(h)
        y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(r, down_t, outer)""",
    "norms around it": """n = LayerNormalization(x, outer)  h = MatMul(n, up)  r = PRelu(h, inner)
        p = MatMul(r, down)  s = Add(p, x)  y = RMSNormalization(s, outer)""",
}


def mlp(build, random, nodes=PLAIN, hidden=384, outputs="y"):
    tensors = {
        "x": normal(random, (2, 5, WIDTH)),
        **{name: weight(random, WIDTH, hidden) for name in ("up", "gate")},
        "both": weight(random, WIDTH, 2 * hidden),
        "down": weight(random, hidden, WIDTH),
        "inner": normal(random, hidden) / 2,
        "outer": normal(random, WIDTH) / 2,
    }
    tensors.update(up_t=tensors["up"].T, down_t=tensors["down"].T)
    return build(nodes, tensors, outputs=outputs, shapes={"x": ["batch", "length", WIDTH]})


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_needs_one_reduction(build, random, name, ranks):
    model = mlp(build, random, MLPS[name])
    steps, shares = shard(model, ranks)
    assert steps == [REDUCE]
    assert_shared_out(shares, 1 / ranks)
    for shape in (1, 1), (3, 23):
        x = normal(random, (*shape, WIDTH))
        assert_matches(model.run_plan(x=x), reference(model, x=x))


@pytest.mark.parametrize(("hidden", "ranks"), [(1001, 2), (500, 3), (777, 5)])
def test_sizes_that_do_not_divide(build, random, hidden, ranks):
    model = mlp(build, random, MLPS["gated"], hidden)
    steps, shares = shard(model, ranks)
    assert steps == [REDUCE]
    assert_shared_out(shares, 1 / ranks + 16 / hidden)
    assert_matches(model.run_plan(), reference(model))
    assert model.run_plan(x=normal(random, (2, 0, WIDTH))).shape == (2, 0, WIDTH)


@pytest.mark.parametrize("name", MLPS)
def test_without_fusion(build, random, name):
    model = mlp(build, random, MLPS[name])
    steps, shares = shard(model, 3, "--no-fuse")
    assert steps == ["AllReduce"]
    assert_shared_out(shares, 1 / 3)
    assert_matches(model.run_plan(), reference(model))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_bits_depend_on_no_launcher_and_no_schedule(build, random, threads, mpirun, ranks):
    model = mlp(build, random, f"{MLPS['gated']} logits = MatMul(y, both)", outputs="y logits")
    assert shard(model, ranks)[0] == [REDUCE, GATHER]
    expected = model.run_plan()
    assert_matches(expected, reference(model))
    for launcher in threads, mpirun:
        assert_same_bits(model.run_together(launcher, [{}] * ranks, file="model.plan"), expected)
    for flags in ["--comm-turns", 3], ["--threads", 2, "--repeat", 2], ["--tile", "3x16x128"]:
        assert_same_bits(model.run("--tensor-parallel", ranks, *flags), expected)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_lone_matmul_is_gathered_and_keeps_its_bits(build, random, ranks):
    x, w, b = normal(random, (2, 7, WIDTH)), weight(random, WIDTH, 1003), normal(random, 1003)
    model = build("p = MatMul(x, w) y = Add(p, b)", {"x": x, "w": w, "b": b})
    steps, shares = shard(model, ranks)
    assert steps == [GATHER]
    assert_shared_out(shares, 1 / ranks + 0.02)
    assert_close(model.run_plan(), product(x, w) + b)
    assert_same_bits(model.run_plan(), model.run())


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (PLAIN, "y r"),
        ("h = MatMul(x, up) n = LayerNormalization(h, inner) y = MatMul(n, down)", "y"),
        ("h = MatMul(x, up) s = Softmax(h) y = MatMul(s, down)", "y"),
        ("h = MatMul(x, up) m = ReduceMax(h) r = Sub(h, m) y = MatMul(r, down)", "y"),
        ("h = MatMul(x, up) p = MatMul(h, down) g = MatMul(p, up) y = MatMul(g, down)", "y"),
        ("h = MatMul(x, up) y = MatMul(h, down) z = MatMul(h, up_t)", "y z"),
        ("h = MatMul(x, up) g = MatMul(x, gate) c = Concat<axis = 1>(h, g) y = MatMul(c, down)", "y"),
        ("t = Transpose<perm = [0, 2, 1]>(x) h = MatMul(up_t, t) r = Relu(h) y = MatMul(down_t, r)", "y"),
    ],
    ids=["output", "norm", "softmax", "maximum", "reused", "two readers", "joined", "weights on the left"],
)
def test_other_uses_of_the_hidden_values(build, random, nodes, outputs):
    model = mlp(build, random, nodes, 200, outputs)
    for flags in [], ["--no-fuse"]:
        assert_matches(model.run("--tensor-parallel", 3, *flags), reference(model))


@pytest.mark.parametrize("flags", [[], ["--no-fuse"]])
@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256)])
def test_half_precision_partial_sums_are_not_rounded(build, dtype, large, flags):
    # Rank 0's part is large + 1, which the type cannot hold, and rank 1's is -large.
    down = np.zeros((64, 32), dtype)
    down[0], down[1], down[63] = large, 1, -large
    model = build(PLAIN, {"x": np.ones((3, 64), dtype), "up": np.eye(64, dtype=dtype), "down": down})
    assert shard(model, 2, *flags)[0] == ["AllReduce" if flags else REDUCE]
    assert_same(model.run_plan(), np.ones((3, 32), dtype))


def test_compile_says_what_stays_replicated(build, random):
    nodes = """[embed] x = Gather(table, ids)  [widen] h = MatMul(x, up)  r = Relu(h)
               [narrow] p = MatMul(r, down)  [classify] y = MatMul(p, head)"""
    table, head = normal(random, (300, WIDTH)), weight(random, WIDTH, 31)
    tensors = {"ids": np.int64([299, 0, 7]), "table": table, "head": head}
    model = build(
        nodes, {**tensors, "up": weight(random, WIDTH, 256), "down": weight(random, 256, WIDTH)}, "ids"
    )
    section = replicated(model.compile("--tensor-parallel", 2))
    assert [name for name in ("embed", "widen", "narrow", "classify") if name in section] == [
        "embed",
        "classify",
    ]
    assert_matches(model.run_plan(), reference(model))
    report = model.inspect("--tensor-parallel", 2)
    assert collectives(report) == [REDUCE]
    assert report["rank_weight_bytes"] == [table.nbytes + 4 * WIDTH * (256 + 32)] * 2
    # What the ranks have in common is stored once.
    assert len(model.plan_bytes()) < table.nbytes + 4 * WIDTH * (512 + 32) + 16384


def test_a_model_with_nothing_to_shard_still_runs(build, random):
    x, w = normal(random, (4, 64)), normal(random, (64, 64))
    model = build("y = MatMul(x, w)", {"x": x, "w": w}, "x w")
    assert collectives(model.inspect("--tensor-parallel", 3)) == []
    assert_close(model.run_plan(), product(x, w))


def test_one_rank_is_no_sharding(build, random):
    model = mlp(build, random)
    steps, shares = shard(model, 1)
    assert (steps, list(shares)) == ([], [1])
    assert_same_bits(model.run_plan(), model.run())


def test_a_plan_has_the_same_bytes_each_time(build, random):
    model = mlp(build, random, MLPS["gated"], 200)
    model.compile("--tensor-parallel", 3)
    first = model.plan_bytes()
    model.compile("--tensor-parallel", 3)
    assert model.plan_bytes() == first


def test_inspect_shows_any_rank(build, random, tilefuse):
    sizes = mlp(build, random, hidden=208).inspect("--tensor-parallel", 3)["rank_weight_bytes"]
    assert len(set(sizes)) == 2
    widths = []
    for rank, size in enumerate(sizes):
        steps = json.loads(tilefuse("inspect", "model.plan", "--json", "--rank", rank).stdout)["steps"]
        assert sum(step["weight_bytes"] for step in steps) == size
        widths.append(steps[0]["outputs"][0]["shape"][-1])
    assert sum(widths) == 208
    assert "no rank 3" in tilefuse("inspect", "model.plan", "--rank", 3, status=1).stderr


def test_bench_compare_and_check_start_the_ranks(build, random, tilefuse, tmp_path):
    model = mlp(build, random)
    model.compile("--tensor-parallel", 3)
    for flags in [], ["--replay"]:
        assert (
            json.loads(tilefuse("bench", "model.plan", "--seconds", 0, "--json", *flags).stdout)["ranks"] == 3
        )
    tilefuse("compare", "model.onnx", "model.plan", "--tolerance", 1e-6)

    (tmp_path / "test_data_set_0").mkdir()
    for name, value in ("input_0.pb", model.inputs["x"]), ("output_0.pb", reference(model)):
        onnx.save_tensor(numpy_helper.from_array(value), tmp_path / "test_data_set_0" / name)
    assert "1 passed" in tilefuse("check", ".", "--tensor-parallel", 3, "--atol", 1e-5).stdout


def test_compare_under_mpirun(build, random, mpirun):
    mlp(build, random).compile("--tensor-parallel", 2)
    mpirun(2, "compare", "model.onnx", "model.plan", "--tolerance", 1e-6)


def test_a_model_with_collectives_of_its_own_is_refused(build, random):
    model = mlp(build, random, f"{PLAIN} [culprit] z = ai.tilefuse.AllReduce(y)", outputs="z")
    assert "culprit" in model.refusal("--tensor-parallel", 2)


@pytest.mark.parametrize("ranks", [0, -1, "all"])
def test_a_bad_number_of_ranks_gives_status_2(build, random, ranks):
    assert "--tensor-parallel" in mlp(build, random).refusal("--tensor-parallel", ranks, status=2)
