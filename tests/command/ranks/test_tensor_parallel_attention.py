"""--tensor-parallel splits attention by heads, however a model spells it."""

import numpy as np
import pytest

from tests.command.codes import normal
from tests.command.sharding import GATHER, REDUCE, assert_matches, assert_shared_out, reference, shard, weight

WIDTH, HEAD, LENGTH = 48, 16, 7

# Each takes x to q4, k4 and v4, which are [batch, length, heads, HEAD].
TO_HEADS = "q4 = Reshape(q3, by_heads)  k4 = Reshape(k3, by_kv_heads)  v4 = Reshape(v3, by_kv_heads)"
PROJECTIONS = {
    "separate": f"""p = MatMul(x, wq)  q3 = Add(p, bq)  k3 = MatMul(x, wk)  v3 = MatMul(x, wv)  {TO_HEADS}""",
    "split": f"""p = MatMul(x, w)  b = Add(p, bias)  q3, k3, v3 = Split<axis = 2>(b, widths)  {TO_HEADS}""",
    "split by heads": """p = MatMul(x, w)  r = Reshape(p, by_all_heads)
        q4, k4, v4 = Split<axis = 2>(r, counts)""",
    "[3, heads, d]": """p = MatMul(x, w)  b = Add(p, bias)  r = Reshape(b, three_outside)
        q4 = Gather<axis = 2>(r, zero)  k4 = Gather<axis = 2>(r, one)  v4 = Gather<axis = 2>(r, two)""",
    "[heads, 3, d]": """p = MatMul(x, w)  r = Reshape(p, three_inside)
        q4, k4, v4 = Split<axis = 3, num_outputs = 3>(r)""",
}


def rotate(name):
    """RoPE, as transformers writes it."""
    return f"""{name}a, {name}b = Split<axis = 3, num_outputs = 2>({name}t)  {name}n = Neg({name}b)
        {name}h = Concat<axis = 3>({name}n, {name}a)
        {name}c = Mul({name}t, cos)  {name}s = Mul({name}h, sin)  {name}r = Add({name}c, {name}s)"""


def repeat(name, source):
    """Gives each head its group's keys or values."""
    return f"""{name}u = Unsqueeze({source}, group_axis)  {name}e = Expand({name}u, groups)
        {name} = Reshape({name}e, repeated)"""


def attention(build, random, heads, kv_heads=None, projection="separate", rope=False, mask=1, cache=False):
    """`mask` is its size along the heads."""
    kv_heads = kv_heads or heads
    counts = np.array([heads, kv_heads, kv_heads])
    nodes = [PROJECTIONS[projection], *(f"{n}t = Transpose<perm = [0, 2, 1, 3]>({n}4)" for n in "qkv")]
    q, k, v = "qt", "kt", "vt"
    if rope:
        nodes += [rotate("q"), rotate("k")]
        q, k = "qr", "kr"
    if cache:
        nodes += [f"keys = Concat<axis = 2>(past_k, {k})  values = Concat<axis = 2>(past_v, {v})"]
        k, v = "keys", "values"
    if kv_heads != heads:
        nodes += [repeat("k", k), repeat("v", v)]
        k, v = "k", "v"
    nodes += [
        f"""kk = Transpose<perm = [0, 1, 3, 2]>({k})  s = MatMul({q}, kk)  scaled = Mul(s, scale)
        masked = Add(scaled, mask)  weights = Softmax(masked)  o4 = MatMul(weights, {v})
        ot = Transpose<perm = [0, 2, 1, 3]>(o4)  o = Reshape(ot, merged)
        out = MatMul(o, wo)  y = Add(out, x)"""
    ]

    past = 3 if cache else 0
    integers = {
        "by_heads": [0, 0, heads, HEAD],
        "by_kv_heads": [0, 0, kv_heads, HEAD],
        "by_all_heads": [0, 0, counts.sum(), HEAD],
        "three_outside": [0, 0, 3, heads, HEAD],
        "three_inside": [0, 0, heads, 3 * HEAD],
        "merged": [0, 0, heads * HEAD],
        "groups": [1, 1, heads // kv_heads, 1, 1],
        "repeated": [0, heads, past + LENGTH, HEAD],
        "group_axis": [2],
        "counts": counts,
        "widths": counts * HEAD,
        "zero": 0,
        "one": 1,
        "two": 2,
    }
    angles = normal(random, (LENGTH, HEAD))
    tensors = {
        **{name: np.array(value, np.int64) for name, value in integers.items()},
        **{f"w{name}": weight(random, WIDTH, count * HEAD) for name, count in zip("qkv", counts)},
        **{name: normal(random, (2, kv_heads, past, HEAD)) for name in ("past_k", "past_v")},
        "x": normal(random, (2, LENGTH, WIDTH)),
        "mask": normal(random, (1, mask, LENGTH, past + LENGTH)),
        "w": weight(random, WIDTH, counts.sum() * HEAD),
        "wo": weight(random, heads * HEAD, WIDTH),
        "bq": normal(random, heads * HEAD),
        "bias": normal(random, counts.sum() * HEAD) / 2,
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "scale": np.float32(HEAD**-0.5),
    }
    inputs, outputs = ("x mask past_k past_v", "y keys values") if cache else ("x mask", "y")
    shapes = {name: ["batch", *tensors[name].shape[1:]] for name in ("x", "past_k", "past_v")}
    return build("\n".join(nodes), tensors, inputs, outputs, shapes)


@pytest.mark.parametrize(("heads", "ranks"), [(4, 2), (7, 3), (8, 8)])
@pytest.mark.parametrize("projection", PROJECTIONS)
def test_each_rank_takes_whole_heads(build, random, projection, heads, ranks):
    model = attention(build, random, heads, projection=projection)
    for flags in [], ["--no-fuse"]:
        steps, shares = shard(model, ranks, *flags)
        assert steps == ["AllReduce" if flags else REDUCE]
        assert_shared_out(shares, -(-heads // ranks) / heads)
        assert_matches(model.run_plan(), reference(model))


@pytest.mark.parametrize("projection", ["separate", "split", "split by heads"])
@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), [(6, 6, 3), (8, 4, 2), (12, 4, 3)])
def test_rope_grouped_heads_and_a_mask_for_each_head(build, random, projection, heads, kv_heads, ranks):
    model = attention(build, random, heads, kv_heads, projection, rope=True, mask=heads)
    steps, shares = shard(model, ranks)
    assert steps == [REDUCE]
    assert shares.max() <= -(-kv_heads // ranks) / kv_heads + 0.02
    assert_matches(model.run_plan(), reference(model))
    assert [step["op"] for step in model.inspect("--tensor-parallel", ranks)["steps"]].count("Attention") == 1


@pytest.mark.parametrize("projection", ["separate", "split"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks"), [(8, 1, 2), (8, 2, 4), (8, 2, 3), (2, 2, 3), (1, 1, 2)]
)
def test_fewer_heads_than_ranks(build, random, projection, heads, kv_heads, ranks):
    model = attention(build, random, heads, kv_heads, projection, rope=True)
    for flags in [], ["--no-fuse"]:
        shares = shard(model, ranks, *flags)[1]
        assert heads < ranks or shares.max() < 0.65
        assert_matches(model.run_plan(), reference(model))


@pytest.mark.parametrize("projection", ["separate", "split"])
@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), [(4, 4, 2), (6, 3, 2), (8, 2, 3)])
def test_a_cache_comes_out_whole(build, random, threads, projection, heads, kv_heads, ranks):
    model = attention(build, random, heads, kv_heads, projection, rope=True, cache=True)
    steps, shares = shard(model, ranks)
    assert steps.count(REDUCE) == 1
    assert steps.count(GATHER) <= 2
    assert shares.max() < 0.7
    assert_matches(model.run_together(threads, [{}] * ranks, file="model.plan"), reference(model))
