"""Random operators draw anew in each run and each turn, and a seed repeats the series."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tilefuse import InferenceSession, Session, compile

from tests.python.common import raises

X = {"x": np.full((2, 300), 0.5, np.float32)}
NODES = [
    "RandomUniform<shape = [600], {}>()",
    "RandomUniform<shape = [1], dtype = 11, {}>()",
    "RandomNormal<shape = [3], {}>()",
    "RandomUniformLike<low = 1.0, high = 2.0, {}>(x)",
    "RandomNormalLike<dtype = 10, {}>(x)",
    "RandomNormalLike<dtype = 1, {}>(constant)",
    "Bernoulli<dtype = 9, {}>(x)",
    "Multinomial<sample_size = 9, {}>(x)",
]
# Each gives `y`, with three numbers for each time that it has run the node `r`, and says how many times.
DRAW = "r = RandomUniform<shape = [3], dtype = 11>()"
LOOP = "Loop<body = b (int64 i, bool on) => (on, {}) {{ {} }}>(four, yes)".format
BRANCH = f"If<then_branch = t () => (r) {{ {DRAW} }}, else_branch = e () => (k) {{ k = Neg(zeros) }}>(c)"
CONTROL = {
    "loop": (f"y = {LOOP('r', DRAW)}", 4),
    "nested loops": (f"y = {LOOP('s', 's = ' + LOOP('r', DRAW))}", 16),
    "scan": (f"y = Scan<num_scan_inputs = 1, body = b (double z) => (r) {{ {DRAW} }}>(zeros)", 3),
    "if": (f"y = {BRANCH}", 1),
    "if in a loop": (f"y = {LOOP('s', f's = {BRANCH}')}", 4),
    "loop in an if": (
        f"""y = If<then_branch = t () => (s) {{ s = {LOOP("r", DRAW)} }},
                   else_branch = e () => (k) {{ k = Constant<value = double[1, 1] {{0}}>() }}>(c)""",
        4,
    ),
}


def with_control(nodes, outputs="y"):
    constants = "<int64 four = {4}, bool yes = {1}, double[3] zeros = {0, 0, 0}>"
    return f"(bool c) => ({outputs}) {constants} {{ {nodes} }}"


def graph_of(node, seed=""):
    node = node.format(seed).replace(", >", ">")
    return f"(float[n, 300] x) => (y) <float[3] constant = {{1, 2, 3}}> {{ y = {node} }}"


def series(session, inputs=X):
    return [session.run(inputs)["y"].tobytes() for _ in range(4)]


@pytest.mark.parametrize("node", NODES)
def test_each_run_draws_anew_and_a_sessions_seed_repeats_the_series(compile_graph, node):
    plan = compile_graph(graph_of(node))
    runs = [run for seed in (None, None, 0, 1, 2**63) for run in series(Session(plan, seed=seed))]
    assert len(set(runs)) == len(runs)
    for threads in 1, 3:
        assert series(Session(plan, seed=1, threads=threads)) == runs[12:16]
    drop_in = InferenceSession(plan, seed=1)
    assert [drop_in.run(None, X)[0].tobytes() for _ in range(4)] == runs[12:16]


@pytest.mark.parametrize("node", NODES)
def test_a_nodes_own_seed_repeats_its_series_in_any_session(compile_graph, node):
    plan = compile_graph(graph_of(node, "seed = 0.0"))
    runs = series(Session(plan))
    assert len(set(runs)) == len(runs)
    assert series(Session(plan)) == series(Session(plan, seed=5, threads=1)) == runs


def test_runs_and_seeds_are_independent(compile_graph):
    plan = compile_graph(graph_of("RandomUniform<shape = [40000]>()"))
    runs = [np.frombuffer(run, np.float32) for seed in range(3) for run in series(Session(plan, seed=seed))]
    np.testing.assert_allclose(np.corrcoef(runs), np.eye(len(runs)), atol=0.02)
    assert len(np.unique(runs)) > 0.98 * np.size(runs)  # None is a shifted copy of another.


@pytest.mark.parametrize("name", CONTROL)
def test_each_turn_draws_anew(save_model, tmp_path, tilefuse, name):
    nodes, turns = CONTROL[name]
    plan = compile(tmp_path / save_model(with_control(nodes)))
    inputs = {"c": np.array(True)}
    runs = series(Session(plan, seed=7), inputs)
    assert len(np.unique(np.frombuffer(b"".join(runs)))) == len(runs) * turns * 3
    assert series(Session(plan, seed=7, threads=1), inputs) == runs
    np.savez(tmp_path / "inputs.npz", **inputs)
    tilefuse("run", "model.onnx", "-i", "inputs.npz", "-o", ".", "--reference", "--seed", 7, "--repeat", 4)
    assert np.load(tmp_path / "y.npy").tobytes() == runs[3]


def test_what_is_drawn_outside_a_body_is_the_same_inside(compile_graph):
    branch = "If<then_branch = t () => (k) { k = Identity(r) }, else_branch = e () => (k) { k = Neg(r) }>(c)"
    graph = with_control(f"{DRAW}  y = {LOOP('s', 's = Identity(r)')}  z = {branch}", "r, y, z")
    r, y, z = Session(compile_graph(graph)).run({"c": np.array(True)}).values()
    np.testing.assert_array_equal([*y, z], [r] * 5)


def test_nodes_of_one_name_are_independent(save_model, tmp_path, tilefuse):
    draw = '["twin"] {} = RandomUniform<shape = [3], dtype = 11>()'.format
    nodes = f"{draw('p')} {draw('q')} y = {LOOP('r', draw('r'))} z = {LOOP('r', draw('r'))}"
    plan = compile(tmp_path / save_model(with_control(nodes, "p, q, y, z")))
    drawn = np.concatenate(list(Session(plan).run({"c": np.array(True)}).values()), axis=None)
    assert len(np.unique(drawn)) == drawn.size
    plan.save(tmp_path / "model.plan")
    tilefuse("compare", "model.onnx", "model.plan", "--tolerance", 0)


def test_a_refused_input_takes_no_draws(compile_graph):
    for node in "RandomUniformLike(x)", "NonZero(b)  b = Bernoulli(x)":
        plan = compile_graph(graph_of(node))
        session = Session(plan, seed=1)
        with raises("invalid_argument", "input 'x'"):
            session.run({"x": X["x"].T})
        assert series(session) == series(Session(plan, seed=1))


def test_threads_that_share_a_session_share_out_its_series(compile_graph):
    plan = compile_graph(graph_of(NODES[0]))
    shared, alone = Session(plan, seed=1), Session(plan, seed=1)
    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(lambda _: shared.run(X)["y"].tobytes(), range(300))
    assert set(runs) == {alone.run(X)["y"].tobytes() for _ in range(300)}


def test_the_ranks_of_one_session_draw_alike(compile_graph):
    identity = ", ".join(map(str, np.eye(32).ravel()))
    graph = f"(float[2, 32] x) => (r, y) <float[32, 32] w = {{{identity}}}> {{ r = RandomNormalLike(x)"
    session = Session(compile_graph(graph + " y = MatMul(r, w) }", tensor_parallel=2))
    for _ in range(3):
        np.testing.assert_array_equal(*session.run({"x": np.zeros((2, 32), np.float32)}).values())


@pytest.mark.parametrize("seed", [-1, 2**64, 1.0, np.float32(1.5), True, "1"])
def test_a_seed_that_is_no_64_bit_integer_is_refused(compile_graph, seed):
    with raises("invalid_argument", "seed is"):
        Session(compile_graph(graph_of(NODES[0])), seed=seed)
