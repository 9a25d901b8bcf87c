"""Sequences and optionals, against Python's lists."""

import functools
import json
import subprocess

import numpy as np
import onnx
import pytest
import tilefuse

from tests.python.common import parsed, raises

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def run(graph, **feed):
    return list(tilefuse.Session(tilefuse.compile(parsed(graph))).run(feed).values())


@pytest.fixture
def steps_of(command, tmp_path):
    """The attributes of a graph's steps, by their ops."""

    def steps(graph):
        onnx.save(parsed(graph), tmp_path / "model.onnx")
        report = json.loads(subprocess.check_output([command, "inspect", tmp_path / "model.onnx", "--json"]))
        return {step["op"]: step["attributes"] for step in report["steps"]}

    return steps


def listed(arrays):
    return [array.tolist() for array in arrays]


def test_a_sequence_that_is_known_while_importing_leaves_no_trace(steps_of):
    graph = """(float[n, 2] x) => (y) <int64 first = {0}, int64 last = {-1}> {
        parts = SplitToSequence<axis = 1, keepdims = 0>(x)
        a = SequenceAt(parts, first)  b = SequenceAt(parts, last)  y = Sub(a, b) }"""
    assert run(graph, x=X)[0].tolist() == [-1, -1, -1]
    assert not {"Measure", "Loop", "Concat"} & set(steps_of(graph))


def test_a_split_of_one_drops_its_axis_as_exporters_expect():
    graph = "(float[n, 2] x) => (y) <int64 one = {1}> { y = SplitToSequence<keepdims = 0>(x, one) }"
    assert listed(run(graph, x=X)[0]) == X.tolist()


def test_a_saved_plan_takes_and_gives_items_of_any_ranks(tmp_path):
    graph = "(seq(float[]) s, float[3, 2] x, int64 at) => (y) { y = SequenceInsert(s, x, at) }"
    tilefuse.compile(parsed(graph)).save(tmp_path / "m.plan")
    session = tilefuse.Session(tilefuse.Plan.load(tmp_path / "m.plan"))
    for items in [], [np.float32(7), X[0], X[:0], X[None]]:
        for at in range(-len(items), len(items) + 1):
            expected = list(items)
            expected.insert(at, X)
            actual = session.run({"s": items, "x": X, "at": np.array(at)})["y"]
            assert [one.shape for one in actual] == [one.shape for one in expected]
            assert listed(actual) == listed(expected)
    with raises("invalid_argument", "outside the sequence"):
        session.run({"s": [X], "x": X, "at": np.array(2)})
    with raises("invalid_argument", "'s' is float64, but the model takes float32"):
        session.run({"s": [X.astype(float)], "x": X, "at": np.array(0)})
    with raises("invalid_argument", "must be a list of arrays"):
        session.run({"s": X, "x": X, "at": np.array(0)})


def test_items_need_not_have_their_declared_shape():
    session = tilefuse.InferenceSession(
        parsed("(seq(float[2]) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }")
    )
    for items in [X[0], X[1]], [X[:, 0], X[0]], [X, X]:
        assert session.run(None, {"s": items})[0].tolist() == np.concatenate(items).tolist()


def test_an_optional_may_be_left_out():
    graph = """(optional(float[2]) bias, float[3, 2] x) => (y, optional(float[2]) same) {
        has = OptionalHasElement(bias)  same = Identity(bias)
        y = If<then_branch = a () => (sum) { b = OptionalGetElement(bias)  sum = Add(x, b) },
               else_branch = b () => (plain) { plain = Identity(x) }>(has) }"""
    assert listed(run(graph, x=X, bias=X[1])) == [(X + X[1]).tolist(), X[1].tolist()]
    for feed in {}, {"bias": None}:
        y, same = run(graph, x=X, **feed)
        assert (y.tolist(), same) == (X.tolist(), None)
    assert [one.type for one in tilefuse.InferenceSession(parsed(graph)).get_inputs()] == [
        "optional(tensor(float))",
        "tensor(float)",
    ]
    with raises("invalid_argument", "the optional is empty"):
        run("(optional(float[2]) bias) => (y) { y = OptionalGetElement(bias) }")


# A loop's first value, its body from `whole` and `x` to `more`, and what that comes to in Python.
APPENDING = {
    "to a sequence": ("SequenceEmpty()", "more = SequenceInsert(whole, x)", lambda n: [X] * n),
    "in some turns": (
        "SequenceConstruct(x)",
        """rest = Mod(turn, two)  is_odd = Cast<to = 9>(rest)
           more = If<then_branch = a () => (longer) { longer = SequenceInsert(whole, x) },
                     else_branch = b () => (same) { same = Identity(whole) }>(is_odd)""",
        lambda n: [X] * (1 + n // 2),
    ),
    "what follows from the last item": (
        "SequenceConstruct(x)",
        "item = SequenceAt(whole, last)  next = Neg(item)  more = SequenceInsert(whole, next)",
        lambda n: [X * (-1) ** turn for turn in range(n + 1)],
    ),
    "what it then reads": (
        "SequenceConstruct(x)",
        """longer = SequenceInsert(whole, x)  item = SequenceAt(longer, turn)  next = Neg(item)
           more = SequenceInsert(longer, next)""",
        lambda n: functools.reduce(lambda items, turn: [*items, X, -[*items, X][turn]], range(n), [X]),
    ),
    "rows in some turns": (
        "Identity(x)",
        """rest = Mod(turn, two)  is_odd = Cast<to = 9>(rest)
           more = If<then_branch = a () => (longer) { longer = Concat<axis = 0>(whole, x) },
                     else_branch = b () => (same) { same = Identity(whole) }>(is_odd)""",
        lambda n: np.tile(X, (1 + n // 2, 1)),
    ),
    "to an empty matrix": (
        "Constant<value = float[0, 0] {}>()",
        "more = Concat<axis = 0>(whole, x)",
        lambda n: np.tile(X, (n, 1)),
    ),
    "rows": ("Identity(x)", "more = Concat<axis = 0>(whole, x, x)", lambda n: np.tile(X, (1 + 2 * n, 1))),
    "columns": ("Identity(x)", "more = Concat<axis = 1>(whole, x)", lambda n: np.tile(X, (1, 1 + n))),
    "to PyTorch's empty vector": (
        "Constant<value = float[0] {}>()",
        "more = Concat<axis = 1>(whole, x)",
        lambda n: np.tile(X, (1, n)) if n else [],
    ),
}


@pytest.mark.parametrize("name", APPENDING)
def test_a_loop_appends_in_place(name, steps_of):
    first, body, expected = APPENDING[name]
    graph = f"""(float[3, 2] x, int64 turns) => (y) <int64 two = {{2}}, int64 last = {{-1}}> {{
        first = {first}
        y = Loop<body = b (int64 turn, bool on, whole) => (on, more) {{
            {body} }}>(turns, "", first) }}"""
    session = tilefuse.InferenceSession(parsed(graph))
    for turns in 5, 0, 1, 300:
        [y] = session.run(None, {"x": X, "turns": np.array(turns)})
        assert listed(y) == listed(expected(turns))
    # So no turn copies what the earlier ones gave.
    assert "appended=" in steps_of(graph)["Loop"]


def test_a_rank_may_change_only_in_the_first_turn():
    graph = """(float[2] x, int64 turns) => (y) <int64[1] axis = {0}> {
        y = Loop<body = b (int64 turn, bool on, v) => (on, wider) {
            wider = Unsqueeze(v, axis) }>(turns, "", x) }"""
    with raises("unsupported", "only in the first turn"):
        tilefuse.compile(parsed(graph))


def test_a_batch_of_sequences_with_their_own_lengths_is_scanned():
    model = parsed("""(int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (last, sums) {
        last, sums = Scan<num_scan_inputs = 1, directions = [1],
            body = b (float[1] s, float[1] v) => (t, u) { t = Add(s, v)  u = Identity(t) }
        >(lengths, start, x) }""")
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("", 8))
    feed = {"lengths": np.array([3, 2]), "start": np.float32([[0], [10]]), "x": X.reshape(2, 3, 1)}
    last, sums = tilefuse.InferenceSession(model).run(None, feed)
    assert (last[:, 0].tolist(), sums[..., 0].tolist()) == ([3, 17], [[2, 3, 3], [14, 17, 0]])
