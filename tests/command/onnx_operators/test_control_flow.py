"""If, Loop and Scan, against worked values and NumPy, from saved plans and by the reference run."""

import json

import numpy as np
import pytest

from tests.command.codes import normal


def assert_gives(model, expected, **inputs):
    model.compile()
    for actual in (
        model.run_plan(**inputs),
        model.run("--no-fuse", **inputs),
        model.run("--reference", **inputs),
    ):
        for one, other in zip(actual if len(model.outputs) > 1 else [actual], expected, strict=True):
            assert one.shape == np.shape(other)
            np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5)


@pytest.fixture
def branching(build, random):
    """The branches share a weight, and give results of different lengths."""
    nodes = """r = Relu(x)
        t, same = If<then_branch = a () => (p, r1) { p = MatMul(r, w)  r1 = Neg(r) },
                     else_branch = b () => (q, x1) {
                         j = Concat<axis = 0>(x, r)  q = MatMul(j, w)  x1 = Identity(x) }>(c)
        y = Add(t, bias)"""
    tensors = {
        "x": normal(random, (3, 40)),
        "c": np.array([True]),
        "w": normal(random, (40, 50)),
        "bias": normal(random, 50),
    }
    return build(nodes, tensors, "x c", "y same", {"x": ["n", 40]}), tensors


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_if_takes_either_branch(branching, random, rows):
    model, tensors = branching
    x, w, bias = normal(random, (rows, 40)), tensors["w"], tensors["bias"]
    r = np.maximum(x, 0)
    assert_gives(model, [r @ w + bias, -r], x=x)
    assert_gives(model, [np.concatenate([x, r]) @ w + bias, x], x=x, c=np.array([False]))


def test_inspect_shows_the_bodies_and_the_sizes_that_are_known(branching):
    report = branching[0].inspect()
    steps = report["steps"]
    (position,) = (i for i, step in enumerate(steps) if step["op"] == "If")
    assert [(step["parent"], step["body"]) for step in steps if step["op"] == "MatMul"] == [
        (position, 0),
        (position, 1),
    ]
    assert [output["shape"] for output in report["outputs"]] == [["t[0]", 50], ["n", 40]]
    assert report["symbols"] == ["n"]
    assert report["weight_bytes"] < 2 * 40 * 50 * 4


def test_a_profile_times_only_the_branch_that_is_taken(branching, tilefuse):
    steps = json.loads(tilefuse("bench", "model.onnx", "--profile", "--json", "--seconds", 0.01).stdout)[
        "steps"
    ]
    assert [step["median_seconds"] > 0 for step in steps if step["op"] == "MatMul"] == [True, False]


def test_weights_in_a_body_are_quantized_or_excluded(branching):
    model = branching[0]
    assert model.inspect("--quantize", "int8")["weight_bytes"] < 40 * 50 * 2
    assert "no node matches" in model.refusal("--quantize", "int8", "--exclude", "nothing")


def test_a_condition_that_shapes_decide_leaves_no_if(build, random):
    nodes = """s = Shape<start = 1>(x)  c = Equal(s, one)
        y = If<then_branch = a () => (p) { p = Squeeze(x, one) },
                      else_branch = b () => (q) { q = ImageDecoder(x) }>(c)"""
    x = normal(random, (4, 1))
    model = build(nodes, {"x": x, "one": np.array([1])}, shapes={"x": ["n", 1]})
    assert_gives(model, [x[:, 0]])
    assert "If" not in [step["op"] for step in model.inspect()["steps"]]


def test_two_ifs_with_one_condition_stay_two(build):
    nodes = """a = If<then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>(c)
               b = If<then_branch = a () => (p) { p = Exp(x) },
                      else_branch = b () => (q) { q = Abs(x) }>(c)"""
    x = np.float32([1, -2])
    assert_gives(build(nodes, {"x": x, "c": np.array(True)}, "x c", "a b"), [-x, np.exp(x)])


DOUBLING = """y, sums = Loop<body = g (i, going, v) => (again, longer, sum) {
        longer = Concat<axis = 0>(v, v)
        sum = ReduceSum<keepdims = 0>(longer)
        again = Less(sum, limit)
    }>(turns, start, x)"""


@pytest.mark.parametrize(
    ("turns", "start", "limit", "made"),
    [(3, True, 1e9, 3), (9, True, 20, 3), (0, True, 9, 0), (-1, True, 9, 0), (5, False, 9, 0)],
)
def test_a_loop_whose_state_grows_stops_by_count_or_by_condition(build, turns, start, limit, made):
    tensors = {
        "x": np.float32([1, 2]),
        "turns": np.array(turns),
        "start": np.array(start),
        "limit": np.float32(limit),
    }
    model = build(DOUBLING, tensors, "x turns start limit", "y sums")
    assert_gives(model, [np.tile([1, 2], 2**made), 3 * 2 ** np.arange(1, made + 1)])


def test_a_loop_without_inputs_for_them_stops_by_its_bodys_condition(build):
    nodes = """a, b = Loop<body = g (i, going, u, v) => (again, v1, w) {
        v1 = Identity(v)  w = Add(u, v)  again = Less(w, hundred)
    }>("", "", x, x)"""
    model = build(nodes, {"x": np.int64([1]), "hundred": np.array(100)}, "x", "a b")
    assert_gives(model, [[89], [144]])


@pytest.mark.parametrize(
    ("counter", "condition", "start", "rank"),
    [("int64[1]", "bool[1]", True, 1), ("int64", "bool", [True], 0), ("int64[1]", "", [True], 1)],
)
def test_a_body_gets_its_counter_and_condition_as_it_declares_them(build, counter, condition, start, rank):
    nodes = f"""rows, flags = Loop<body = g ({counter} i, {condition} c) => (again, row, flag) {{
        again = Identity(c)  row = Gather(x, i)  flag = Identity(c)
    }}>(turns, start)"""
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    model = build(nodes, {"x": x, "turns": np.int64([3]), "start": np.array(start)}, outputs="rows flags")
    assert_gives(model, [x.reshape(3, *[1] * rank, 2), np.ones((3, *[1] * rank), bool)])
    assert model.inspect()["outputs"][0]["shape"][0] == 3


def test_a_branch_may_need_what_only_later_turns_have(build):
    nodes = """y = Loop<body = g (i, c, seen) => (c1, more) {
        c1 = Identity(c)  is_later = Greater(i, zero)
        last = If<then_branch = a () => (p) {
          s = Slice(seen, minus, far)  t = Squeeze(s, first)  p = Add(t, x) },
                  else_branch = b () => (q) { q = Identity(x) }>(is_later)
        more = Concat<axis = 0>(seen, last)
    }>(three, , none)"""
    integers = {"zero": 0, "three": 3, "minus": [-1], "far": [99], "first": [0]}
    tensors = {"x": np.float32([2]), "none": np.float32([])} | {k: np.array(v) for k, v in integers.items()}
    assert_gives(build(nodes, tensors), [[2, 4, 6]])


def test_a_weight_that_is_transposed_outside_a_loop_is_still_one_inside(build, random):
    nodes = """t = Transpose(w)
        y = Loop<body = g (i, c, v) => (c1, p) { c1 = Identity(c)  p = MatMul(v, t) }>(two, , x)"""
    x, w = normal(random, (1, 64)), normal(random, (64, 64)) / 8
    model = build(nodes, {"x": x, "w": w, "two": np.array(2)})
    assert_gives(model, [x @ w.T @ w.T])
    assert model.inspect("--quantize", "int8")["weight_bytes"] < w.nbytes / 3


def test_bodies_nest_and_read_from_any_level(build):
    nodes = """y = Loop<body = outer (i, c, total) => (c1, next) {
        c1 = Identity(c)
        next = Loop<body = inner (j, d, sum) => (d1, more) {
            d1 = Identity(d)  half = Mod(j, two)  odd = Cast<to = 9>(half)
            term = If<then_branch = a () => (p) { p = Mul(i, x) },
                      else_branch = b () => (q) { q = Neg(j) }>(odd)
            more = Add(sum, term)
        }>(i, , total)
    }>(x, , zero)"""
    model = build(nodes, {"x": np.array(6), "zero": np.array(0), "two": np.array(2)})
    assert_gives(model, [sum(i * 6 if j % 2 else -j for i in range(6) for j in range(i))])


@pytest.mark.parametrize("length", [0, 1, 5])
def test_scan_along_any_axis_in_either_direction(build, random, length):
    nodes = """last, y = Scan<num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                              scan_output_axes = [1], scan_output_directions = [1],
                              body = g (h, column) => (next, shown) {
        next = Add(h, column)  shown = Mul(next, w)
    }>(h0, x)"""
    x, h, w = normal(random, (3, length)), normal(random, 3), normal(random, 3)
    model = build(nodes, {"x": x, "h0": h, "w": w}, "x h0", "last y", {"x": ["n", "t"], "h0": ["n"]})
    sums = h[:, None] + np.cumsum(x[:, ::-1], axis=1)[:, ::-1]
    assert_gives(model, [h + x.sum(axis=1), sums * w[:, None]])
    assert model.inspect()["outputs"][1]["shape"][1] == "t"


def test_an_error_in_a_body_names_its_node(build):
    nodes = """y = Loop<body = g (i, c, v) => (c1, w) {
        c1 = Identity(c)  [pick] w = Gather(x, i)
    }>(n, , zero)"""
    model = build(nodes, {"x": np.float32([1, 2]), "n": np.array(3), "zero": np.float32(0)}, "x n")
    assert all(part in model.refusal() for part in ("'y'", "'pick'", "index 2"))


def test_scanned_outputs_must_keep_their_shape(build):
    nodes = "y = Loop<body = g (i, c) => (c1, r) { c1 = Identity(c)  r = Range(zero, i, one) }>(x, go)"
    model = build(
        nodes,
        {"x": np.array(3), "zero": np.array(0), "one": np.array(1), "go": np.array(True)},
    )
    assert "gives int64[1, 1], which cannot follow the int64[1, 0]" in model.refusal()


def test_one_error_lists_what_is_unsupported_inside_and_after(build):
    nodes = """t = If<then_branch = a () => (p) { p = ImageDecoder(x) },
                      else_branch = b () => (q) { q = Neg(x) }>(c)
               y = If<then_branch = a () => (p) { p = StringSplit(t) },
                      else_branch = b () => (q) { q = Neg(t) }>(c)"""
    message = build(nodes, {"x": np.float32([[1]]), "c": np.array(True)}, "x c").refusal()
    assert "ImageDecoder: unknown" in message
    assert "StringSplit: unknown" in message


def test_a_plan_takes_only_the_branch_of_lower_rank(build, tilefuse, tmp_path):
    nodes = (
        "y = If<then_branch = a () => (p) { p = Flatten(x) }, else_branch = b () => (q) { q = Neg(x) }>(c)"
    )
    build(nodes, {"x": np.float32([1]), "c": np.array(True)}, "x c")
    np.savez(tmp_path / "in.npz", x=np.float32([1]), c=True)
    assert "float32[1, 1]" in tilefuse("run", "model.onnx", "-i", "in.npz").stdout
    tilefuse("compile", "model.onnx", "-o", "model.plan")
    refusal = tilefuse("run", "model.plan", "-i", "in.npz", status=1).stderr
    assert "specialized on whether its condition" in refusal


@pytest.mark.parametrize(
    ("flags", "text"), [(["--tensor-parallel", 2], "tensor-parallel"), (["--paged-kv"], "paged")]
)
def test_ranks_and_paging_refuse_control_flow(branching, tilefuse, flags, text):
    message = tilefuse("compile", "model.onnx", "-o", "model.plan", *flags, status=1).stderr
    assert text in message
    assert "node 't'" in message
