"""Ranks that depend on sizes, against NumPy."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tilefuse
from tilefuse import InferenceSession

from tests.python.common import parsed, raises

SQUEEZE = "(float[a, b] x) => (y) { y = Squeeze(x) }"


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def check(session, expected, **feed):
    np.testing.assert_array_equal(session.run(None, feed)[0], expected, strict=True)


def compilations(session):
    return session._runner._native.compilations()


def test_each_rank_is_compiled_once():
    session = InferenceSession(parsed(SQUEEZE))
    for shape in [(2, 3), (1, 3), (2, 1), (1, 1), (0, 1), (5, 4), (1, 7)] * 2:
        check(session, counting(*shape).squeeze(), x=counting(*shape))
    assert compilations(session) == 4


def test_threads_share_a_session_that_specializes():
    session = InferenceSession(parsed(SQUEEZE))
    arrays = [counting(1 + turn % 2, 1 + turn % 3) for turn in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: check(session, x.squeeze(), x=x), arrays))


def test_a_plan_refuses_another_rank_and_a_hint_compiles_it():
    with raises("invalid_argument", "'Squeeze:y'.*specialized.*hint for 'a'"):
        tilefuse.Session(tilefuse.compile(parsed(SQUEEZE))).run({"x": counting(1, 3)})
    session = tilefuse.Session(tilefuse.compile(parsed(SQUEEZE), hints={"a": 1, "b": 2}))
    assert session.run({"x": counting(1, 5)})["y"].shape == (5,)


def test_an_input_of_unknown_rank():
    model = parsed("(float[] x) => (y) { y = Transpose(x) }")
    session = InferenceSession(model)
    assert session.get_inputs()[0].shape == []
    for shape in [(2, 3), (), (4, 1, 2), (5, 6)]:
        check(session, counting(*shape).T, x=counting(*shape))
    assert compilations(session) == 3
    with raises("unsupported", "declares no shape for input 'x'"):
        tilefuse.compile(model)
    assert tilefuse.compile(model, shapes={"x": ["n", None, 3]}).outputs[0].shape == (3, "x[1]", "n")


def test_axes_of_one_name_may_differ_where_no_node_minds():
    session = InferenceSession(parsed("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }"))
    for sizes in (2, 2), (1, 3), (4, 0), (3, 3):
        a, b = map(counting, sizes)
        check(session, np.concatenate([a, b]), a=a, b=b)
    assert compilations(session) == 2
    with raises("invalid_argument", "cannot be broadcast"):
        InferenceSession(parsed("(float[n] a, float[n] b) => (y) { y = Add(a, b) }")).run(
            None, {"a": counting(2), "b": counting(3)}
        )


def test_a_size_of_zero_copies_the_axis():
    session = InferenceSession(
        parsed("""(float[n, 6] x, float[m] like) => (y) <int64[1] rest = {-1}> {
        size = Shape(like)  shape = Concat<axis = 0>(size, rest)  y = Reshape(x, shape) }""")
    )
    for length, rows in (3, 3), (0, 2), (4, 4):
        check(session, counting(2, 6).reshape(rows, -1), x=counting(2, 6), like=counting(length))


def test_a_list_of_sizes_may_have_any_length():
    session = InferenceSession(parsed("(float[6] x, int64[?] shape) => (y) { y = Reshape(x, shape) }"))
    for shape in [2, 3], [6], [1, -1, 2], [3, 2]:
        check(session, counting(6).reshape(shape), x=counting(6), shape=np.array(shape))
    assert compilations(session) == 3


def test_a_rank_may_depend_on_data_and_the_guess_may_be_invalid():
    """The first guess is the branch of lower rank, which the Transpose cannot take."""
    session = InferenceSession(
        parsed("""(float[2] x, bool widens) => (y) <int64[1] axis = {0}> {
        z = If<then_branch = a () => (wide) { wide = Unsqueeze(x, axis) },
               else_branch = b () => (same) { same = Identity(x) }>(widens)
        y = Transpose<perm = [1, 0]>(z) }""")
    )
    for _ in range(2):
        check(session, counting(2, 1), x=counting(2), widens=np.array(True))
        with raises("invalid_model", "Transpose"):
            session.run(None, {"x": counting(2), "widens": np.array(False)})


def test_branches_that_use_the_same_names_are_specialized_apart():
    def branch(x):
        hits = f"z = NonZero({x})  s = Squeeze(z)  shape = Shape(s)  rank = Size(shape)"
        return f"""If<then_branch = t () => (rank) {{ {hits} }},
                      else_branch = e () => (n) {{ n = Size({x}) }}>(on)"""

    session = InferenceSession(
        parsed(f"(float[2] a, float[2] b, bool on) => (p, q) {{ p = {branch('a')}  q = {branch('b')} }}")
    )
    ranks = session.run(None, {"a": np.float32([1, 0]), "b": np.float32([1, 1]), "on": np.array(True)})
    assert ranks == [0, 1]


def test_a_run_keeps_its_random_numbers_while_it_changes_its_plan():
    def lengths(last):
        session = InferenceSession(
            parsed(f"""(float[3] x) => (y) {{
            r = RandomUniformLike(x)  m = Round(r)  z = NonZero(m)  y = {last}(z) }}"""),
            seed=1,
        )
        return [session.run(None, {"x": counting(3)})[0].size for _ in range(40)]

    assert lengths("Squeeze") == lengths("Identity")


def test_what_no_shape_would_cure_is_refused_at_once():
    with raises("unsupported", "Unheard"):
        InferenceSession(parsed("(float[] x) => (y) { y = Unheard(x) }"))
    with raises("unsupported", "input 'm'"):
        InferenceSession(parsed("(float[] x, map(int64, float) m) => (y) { y = Neg(x) }"))
    with raises("invalid_argument", "no symbol 'c'"):
        InferenceSession(parsed(SQUEEZE), hints={"c": 1})


def test_turns_that_need_different_ranks_are_refused():
    session = InferenceSession(
        parsed("""(float[3] x) => (y) <int64 turns = {3}, int64[1] zero = {0}> {
        y = Loop<body = b (int64 turn, bool on) => (on, total) {
            end = Unsqueeze(turn, zero)  part = Slice(x, zero, end)  flat = Squeeze(part)
            total = ReduceSum<keepdims = 0>(flat) }>(turns, "") }""")
    )
    with raises("invalid_argument", "specialized"):
        session.run(None, {"x": counting(3)})


@pytest.mark.parametrize("change", ["deleted", "replaced", "overwritten"])
def test_a_later_plan_comes_from_the_file_as_it_was(tmp_path, change):
    def save(factor, name):
        graph = f"(float[n] x) => (y) <float w = {{{factor}}}> {{ p = Mul(x, w)  y = Squeeze(p) }}"
        onnx.save(parsed(graph), tmp_path / name)
        return tmp_path / name

    model, other = save(2, "model.onnx"), save(3, "other.onnx")
    session, one = InferenceSession(model), np.float32([1])
    {
        "deleted": model.unlink,
        "replaced": lambda: other.rename(model),
        "overwritten": lambda: shutil.copyfile(other, model),
    }[change]()
    check(session, np.float32([0, 2]), x=counting(2))
    if change == "overwritten":
        with raises("io", "has changed"):
            session.run(None, {"x": one})
    else:
        check(session, np.float32(2), x=one)
