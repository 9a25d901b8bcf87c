"""AllReduce as a step of its own, to the bit against NumPy, and the verbs on several ranks."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from tests.command.codes import assert_same, normal
from tests.command.model import assert_same_bits, collectives

TYPES = ["int8", "int32", "int64", "float16", "bfloat16", "float32"]
OPS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
SUM = "y = ai.tilefuse.AllReduce(x)"
EXAMPLE = Path(__file__).parents[3] / "models" / "all_reduce.onnxtxt"


def combine(op, parts):
    """In rank order. Floats are combined in float32, and rounded once."""
    dtype = parts[0].dtype
    wide = [part if dtype.kind == "i" else part.astype(np.float32) for part in parts]
    with np.errstate(all="ignore"):
        return np.asarray(functools.reduce(OPS[op], wide)).astype(dtype)


def values(random, shape, dtype):
    """Integers that wrap; floats of many sizes, which show the order of a sum, with some not finite."""
    if "int" in dtype:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    finite = random.standard_normal(shape) * np.exp2(random.integers(-10, 11, shape))
    others = random.choice([np.nan, np.inf, -np.inf, 0], shape)
    return np.where(random.random(shape) < 0.02, others, finite).astype(dtype)


def assert_combined(actual, op, parts):
    expected = combine(op, parts)
    if expected.dtype.kind == "i":
        assert_same_bits(actual, expected)
    else:
        assert_same(actual, expected)  # Which NaN comes out is not promised.


def check_reductions(build, random, launchers, ranks, shapes, *flags):
    """Reduces each shape, in every type and by every op, in one model."""
    inputs = {f"x{i}": case for i, case in enumerate(itertools.product(shapes, TYPES))}
    feeds = [{name: values(random, *case) for name, case in inputs.items()} for _ in range(ranks)]
    outputs = {f"{op}_{name}": (op, name) for name in inputs for op in OPS}
    nodes = " ".join(f'{y} = ai.tilefuse.AllReduce<op = "{op}">({x})' for y, (op, x) in outputs.items())
    model = build(nodes, feeds[0], " ".join(inputs), " ".join(outputs))
    first, *others = (model.run_together(launcher, feeds, *flags) for launcher in launchers)
    for actual, (op, name) in zip(first, outputs.values()):
        assert_combined(actual, op, [feed[name] for feed in feeds])
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_every_type_and_op_gives_the_same_bits_with_either_launcher(build, random, threads, mpirun, ranks):
    shapes = [(), (3, 0), (2,), (7, 11, 13), (100_019,)]
    check_reductions(build, random, [threads, mpirun], ranks, shapes)


@pytest.mark.parametrize("flags", [["--reference"], ["--no-fuse"], ["--threads", 3], ["--repeat", 5]])
def test_other_ways_to_run_give_those_bits_too(build, random, threads, flags):
    check_reductions(build, random, [threads], 3, [(0,), (1,), (5, 4001)], *flags)


def test_floats_combine_in_rank_order_and_round_once(build, threads):
    singles = np.float32([[1e8, 1], [1, 1e8], [-1e8, -1e8], [1, 3]])
    halves = np.float16([[2048, 60000], [1, 60000], [1, -60000], [0, 0]])
    feeds = [{"x": x, "h": h} for x, h in zip(singles, halves)]
    model = build(f"{SUM} z = ai.tilefuse.AllReduce(h)", feeds[0], "x h", "y z")
    assert_same_bits(model.run_together(threads, feeds), [np.float32([1, 3]), np.float16([2050, 60000])])


def test_one_plan_serves_any_size_and_number_of_ranks(build, random, threads):
    model = build(SUM, {"x": normal(random, (1, 3))}, shapes={"x": ["rows", 3]})
    assert collectives(model.inspect()) == ["AllReduce"]
    for ranks, rows in (2, 50_000), (5, 1), (3, 0), (17, 100):
        parts = normal(random, (ranks, rows, 3))
        y = model.run_together(threads, [{"x": x} for x in parts], file="model.plan")
        assert_combined(y, "sum", parts)
    assert_same_bits(model.run_plan(), model.inputs["x"])


@pytest.mark.parametrize("flags", [[], ["--no-fuse"], ["--reference"]])
def test_views_constants_and_chains(build, random, threads, flags):
    nodes = """t = Transpose(x)           transposed = ai.tilefuse.AllReduce(t)
               s = Slice(x, one, end, one, two)   strided = ai.tilefuse.AllReduce(s)
               e = Expand(x, shape)       expanded = ai.tilefuse.AllReduce(e)
               c = ai.tilefuse.AllReduce(one)     count = Add(c, two)
               once = ai.tilefuse.AllReduce(x)    twice = ai.tilefuse.AllReduce(once)
               unused = ai.tilefuse.AllReduce<op = "prod">(x)
               most = ai.tilefuse.AllReduce<op = "max">(x)  m = Sub(x, most)  gap = ai.tilefuse.AllReduce(m)
               r = ai.tilefuse.AllReduce<op = "min">(x)     least = Transpose(r)"""
    parts = normal(random, (3, 5, 9))
    constants = {"one": [1], "two": [2], "end": [9], "shape": [2, 5, 9]}
    tensors = {"x": parts[0], **{name: np.int64(value) for name, value in constants.items()}}
    model = build(nodes, tensors, "x", "transposed strided expanded count twice gap least")
    total = combine("sum", parts)
    expected = [total.T, total[:, 1::2], np.stack([total] * 2), np.int64([5]), combine("sum", [total] * 3)]
    expected += [combine("sum", parts - parts.max(axis=0)), parts.min(axis=0).T]
    assert_same_bits(model.run_together(threads, [{"x": x} for x in parts], *flags), expected)


def test_a_rank_keeps_its_own_operand(build, random, threads):
    parts = normal(random, (3, 70))
    model = build("n = Neg(x) s = ai.tilefuse.AllReduce(n) y = Sub(s, n)", {"x": parts[0]})
    results = model.run_ranks(threads, [{"x": x} for x in parts], "--repeat", 3)
    assert_same_bits(results, list(combine("sum", -parts) + parts))


def test_microsofts_operator_sums_each_of_its_inputs(build, random, threads):
    feeds = [{"a": normal(random, (2, 5)), "b": normal(random, (33,))} for _ in range(3)]
    model = build("y, z = com.microsoft.AllReduce(a, b)", feeds[0], "a b", "y z")
    for actual, name in zip(model.run_together(threads, feeds), "ab"):
        assert_combined(actual, "sum", [feed[name] for feed in feeds])


@pytest.mark.parametrize("domain", ["ai.tilefuse", "com.microsoft"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float64", "float8_e5m2"])
def test_other_types_are_refused(build, domain, dtype):
    message = build(f"[culprit] y = {domain}.AllReduce(x)", {"x": np.ones(4, dtype)}).refusal()
    assert "culprit" in message
    assert dtype.partition("_")[0] in message


@pytest.mark.parametrize(
    ("node", "word"),
    [
        ('y = ai.tilefuse.AllReduce<op = "mean">(x)', "'mean'"),
        ("y = ai.tilefuse.AllReduce<group = 1>(x)", "group"),
        ("y = ai.tilefuse.AllReduce(x, x)", "input"),
        ("y, z = com.microsoft.AllReduce(x)", "output"),
    ],
)
def test_malformed_nodes_are_refused(build, node, word):
    message = build(f"[culprit] {node}", {"x": np.ones(4, np.float32)}).refusal()
    assert "culprit" in message
    assert word in message


def test_without_a_rank_in_its_path_rank_0_alone_writes(build, launcher, tmp_path):
    model = build("s = ai.tilefuse.AllReduce(x) y = Sub(s, x)", {"x": np.float32([0])})
    inputs = model.rank_flags([{"x": np.float32([x])} for x in (1, 10, 100)])
    launcher(3, "run", "model.onnx", *inputs, "-o", "out")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["y.npy"]
    assert np.load(tmp_path / "out" / "y.npy") == [110]


def test_ranks_may_share_an_input_and_print_one_summary(launcher, tmp_path):
    np.save(tmp_path / "x.npy", np.full(1024, 7, np.float32))
    (summary,) = launcher(3, "run", EXAMPLE, "-i", "x.npy").stdout.splitlines()[1:]
    assert summary.split()[:5] == ["y", "float32[1024]", "21", "21", "21"]


def test_compare_runs_the_reference_on_every_rank(build, random, launcher):
    feeds = [{"x": normal(random, (40,))} for _ in range(3)]
    model = build(SUM, feeds[0])
    model.compile()
    words = ["compare", "model.onnx", "model.plan", *model.rank_flags(feeds), "--tolerance", 0]
    launcher(3, *words)
    build('y = ai.tilefuse.AllReduce<op = "max">(x)', feeds[0])
    launcher(3, *words, status=1)


@pytest.mark.parametrize("flags", [[], ["--replay"], ["--profile"]])
def test_bench_gives_one_report(launcher, flags):
    # The ranks' clocks differ, and yet they must all stop after the same run.
    report = json.loads(launcher(3, "bench", EXAMPLE, "--seconds", 0.05, "--json", *flags).stdout)
    assert report["ranks"] == 3
    assert report["runs"] >= 3
    assert report["p10_seconds"] <= report["median_seconds"] <= report["p90_seconds"]
    assert [step["op"] for step in report.get("steps", [])] == ["AllReduce"] * ("--profile" in flags)


@pytest.mark.parametrize(
    "flags",
    [["--ranks", 0], ["--ranks", -2], ["--ranks", "two"], ["--timeout", -1], ["--timeout", "nan"]],
)
def test_a_malformed_flag_gives_status_2(build, flags):
    assert flags[0] in build(SUM, {"x": np.float32([1])}).refusal(*flags, status=2)
