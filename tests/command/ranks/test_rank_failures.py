"""A rank that fails, disagrees, stalls or is killed ends them all, with its number and the cause."""

import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tests.command.codes import normal
from tests.command.launchers import HANG_SECONDS, Mpirun

SUM = "y = ai.tilefuse.AllReduce(x)"
FUSED = "p = MatMul(x, w) y = ai.tilefuse.AllReduce(p)"
MLP = "h = MatMul(x, up) r = Relu(h) y = MatMul(r, down)"
ONES = {"x": np.ones(4, np.float32)}


def assert_told(result, *words, times=1):
    """At least `times` lines hold all the words."""
    lines = [line for line in result.stderr.splitlines() if all(re.search(word, line) for word in words)]
    assert len(lines) >= times, result.stderr


@pytest.fixture
def refused(launcher, tmp_path):
    """Checks that a run fails and writes nothing, and that each process tells why."""

    def check(ranks, words, *expected):
        result = launcher(ranks, "run", *words, "-o", "out", status=1)
        assert_told(result, *expected, times=ranks if isinstance(launcher, Mpirun) else 1)
        assert not list(tmp_path.glob("out/*"))

    return check


@pytest.mark.parametrize(
    ("nodes", "ranks", "culprit"),
    [
        ("[pick] g = Gather(x, index) p = MatMul(g, w) y = ai.tilefuse.AllReduce(p)", 8, 5),
        ("s = ai.tilefuse.AllReduce(x) [pick] g = Gather(s, index) y = ai.tilefuse.AllReduce(g)", 2, 0),
        ("s = ai.tilefuse.AllReduce(x) [pick] y = Gather(s, index)", 3, 2),
    ],
    ids=["before", "between", "after the last"],
)
def test_a_rank_fails_around_the_collectives(build, random, refused, nodes, ranks, culprit):
    tensors = {"x": normal(random, (4, 8)), "w": normal(random, (8, 300)), "index": np.int64([3])}
    feeds = [{"index": np.int64([77])} if rank == culprit else {} for rank in range(ranks)]
    inputs = build(nodes, tensors, "x index").rank_flags(feeds)
    refused(ranks, ["model.onnx", *inputs], f"rank {culprit} failed: ", "'pick'", "77")


@pytest.mark.parametrize("missing", ["x.1.pb", "model.1.plan"])
def test_a_rank_lacks_a_file(build, refused, tmp_path, missing):
    model = build(SUM, ONES)
    model.compile()
    inputs = model.rank_flags([{}] * 3)
    for rank in range(3):
        (tmp_path / f"model.{rank}.plan").write_bytes(model.plan_bytes())
    (tmp_path / missing).unlink()
    refused(3, ["model.{rank}.plan", *inputs], "rank 1 failed: ", missing)


def test_one_ranks_copy_of_the_plan_is_damaged(build, random, refused, tmp_path):
    model = build(FUSED, {"x": normal(random, (2, 8)), "w": normal(random, (8, 16))})
    model.compile()
    for rank in range(2):
        (tmp_path / f"model.{rank}.plan").write_bytes(
            model.plan_bytes()[:-1] + bytes([model.plan_bytes()[-1] ^ rank])
        )
    refused(2, ["model.{rank}.plan", *model.rank_flags([{}] * 2)], "rank 1 failed: ", "weights are damaged")


def test_a_rank_cannot_write_its_outputs(build, launcher, tmp_path):
    (tmp_path / "out1").write_text("not a folder")
    inputs = build(SUM, ONES).rank_flags([{}] * 2)
    assert_told(
        launcher(2, "run", "model.onnx", *inputs, "-o", "out{rank}", status=1), "rank 1 failed: ", "out1"
    )


@pytest.mark.parametrize(
    ("nodes", "usual", "odd", "shapes"),
    [
        (SUM, (6, 4), (4, 6), [r"\[6, 4\]", r"\[4, 6\]"]),
        (SUM, (0, 4), (50_000, 4), [r"\[0, 4\]", r"\[50000, 4\]"]),
        (FUSED, (200, 4), (1, 4), [r"\[200, 600\]", r"\[1, 600\]"]),
    ],
    ids=["as many elements", "empty and large", "fused"],
)
def test_ranks_disagree_on_a_size(build, random, refused, nodes, usual, odd, shapes):
    tensors = {"x": normal(random, usual), "w": normal(random, (4, 600))}
    model = build(nodes, tensors, shapes={"x": ["m", "k" if nodes == SUM else 4]})
    inputs = model.rank_flags([{}, {}, {"x": normal(random, odd)}])
    refused(3, ["model.onnx", *inputs], "disagree", "rank 2", *shapes)


def test_sizes_that_no_collective_sees_may_differ(build, threads):
    model = build("r = ReduceSum(x) y = ai.tilefuse.AllReduce(r)", ONES, shapes={"x": ["n"]})
    assert model.run_together(threads, [{"x": np.ones(n, np.float32)} for n in (1, 20, 300)]) == [321]


def save_plans(build, folder, tensors, *nodes_of_ranks):
    for rank, nodes in enumerate(nodes_of_ranks):
        build(nodes, tensors).compile()
        (folder / "model.plan").rename(folder / f"model.{rank}.plan")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ('y = ai.tilefuse.AllReduce<op = "max">(x)', "max"),
        ("c = Cast<to = 6>(x) y = ai.tilefuse.AllReduce(c)", "int32"),
        ("s = ai.tilefuse.AllReduce(x) y = ai.tilefuse.AllReduce(s)", "collective 2"),
        ("y = Neg(x)", "the end"),
    ],
    ids=["op", "type", "one more", "none"],
)
def test_plans_of_their_own_must_agree_on_the_collectives(build, threads, tmp_path, other, cause):
    save_plans(build, tmp_path, ONES, SUM, other)
    np.save(tmp_path / "x.npy", ONES["x"])
    assert_told(threads(2, "run", "model.{rank}.plan", "-i", "x.npy", status=1), f"rank 1 .*{cause}")


def test_processes_must_run_the_very_same_plan(build, random, mpirun, tmp_path):
    x, w = normal(random, (2, 64)), normal(random, (64, 64))
    np.save(tmp_path / "x.npy", x)
    for name in "old", "new":
        build(FUSED, {"x": x, "w": w}).compile()
        (tmp_path / "model.plan").rename(tmp_path / f"{name}.plan")
        w[40, 40] += 1
    result = mpirun.each(
        *(["run", f"{name}.plan", "-i", "x.npy"] for name in ("old", "old", "new")), status=1
    )
    assert_told(result, "rank 2", "plan", times=3)


def mlp(build, random):
    sizes = {"x": (2, 32), "up": (32, 192), "down": (192, 32)}
    return build(MLP, {name: normal(random, shape) for name, shape in sizes.items()})


def test_copies_of_a_tensor_parallel_plan_must_be_the_same(build, random, threads, tmp_path):
    for rank in range(2):
        model = mlp(build, random)
        model.compile("--tensor-parallel", 2)
        (tmp_path / "model.plan").rename(tmp_path / f"model.{rank}.plan")
    result = threads(2, "run", "model.{rank}.plan", *model.rank_flags([{}] * 2), status=1)
    assert_told(result, "rank 1", "plan")


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_tensor_parallel_plan_needs_its_own_number_of_ranks(build, random, refused, ranks):
    model = mlp(build, random)
    model.compile("--tensor-parallel", 3)
    refused(ranks, ["model.plan", *model.rank_flags([{}] * ranks)], r"\b3 ranks", rf"\b{ranks}\b")


def test_the_flag_must_give_the_launchers_number_of_ranks(build, mpirun):
    words = ["run", "model.onnx", *build(SUM, ONES).rank_flags([{}] * 2), "--ranks"]
    mpirun(2, *words, 2)
    assert_told(mpirun(2, *words, 5, status=1), "--ranks", r"\b5\b", r"\b2\b")


def test_processes_must_repeat_equally_often(build, mpirun):
    words = ["run", "model.onnx", *build(SUM, ONES).rank_flags([{}] * 2), "--repeat"]
    assert_told(mpirun.each([*words, 2], [*words, 3], status=1), "rank 1", "--repeat", times=2)


def test_a_thread_stalls_past_the_deadline(build, threads):
    nodes = """a = Expand(x, square)  p = MatMul(a, a)  r = ReduceMax<keepdims = 0>(p)
               y = ai.tilefuse.AllReduce(r)"""
    small, large = (np.ones(size, np.float32) for size in (1, 5000))
    model = build(f"n = Shape(x) square = Concat<axis = 0>(n, n) {nodes}", {"x": small}, shapes={"x": ["n"]})
    inputs = model.rank_flags([{}, {"x": large}])
    # Rank 1 has some 250 GFLOP to do in each run, on one thread.
    result = threads(
        2, "run", "model.onnx", *inputs, "--timeout", 0.25, "--threads", 1, "--repeat", 100, status=1
    )
    assert_told(result, "rank 1 stalled", r"0\.25")


def wait_until_running(folder, rank):
    """Gives a rank's process, once that has joined the others and loaded its plan, into huge pages."""
    deadline, file = time.monotonic() + HANG_SECONDS, folder / f"pid.{rank}"
    while time.monotonic() < deadline:
        pid = file.read_text().strip() if file.exists() else ""
        if pid and re.search(r"VmFlags:.* hg", Path(f"/proc/{pid}/smaps").read_text()):
            return int(pid)
        time.sleep(0.02)
    pytest.fail(f"rank {rank} did not start")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.fixture
def interrupt(build, random, command, mpirun, tmp_path):
    """Sends a signal to rank 1 of a job that would run for ever, and checks that no rank is left."""

    def run(ranks, number, *flags, status):
        model = build(FUSED, {"x": normal(random, (8, 64)), "w": normal(random, (64, 256))})
        model.compile("--comm-turns", 4)
        shell = ["sh", "-c", 'echo $$ > pid.$OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]
        words = ["run", "model.plan", *model.rank_flags([{}] * ranks), "--repeat", 10**9, *flags]
        with mpirun.start("-n", ranks, *shell, command, *words) as job:
            pids = [wait_until_running(tmp_path, rank) for rank in range(ranks)]
            os.kill(pids[1], number)
            result = mpirun.finish(job, status)
        deadline = time.monotonic() + HANG_SECONDS
        while not all(map(has_ended, pids)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return result

    return run


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_process_stalls_past_the_deadline(interrupt, ranks):
    result = interrupt(ranks, signal.SIGSTOP, "--timeout", 1.5, status=1)
    assert_told(result, "rank 1 stalled", r"1\.5", times=ranks - 1)


def test_a_process_is_killed(interrupt):
    assert_told(interrupt(3, signal.SIGKILL, status=128 + signal.SIGKILL), "rank 1")


def test_a_sharded_plan_needs_the_same_inputs_on_all_ranks(build, random, refused):
    tensors = {"x": normal(random, (2, 8)), "up": normal(random, (8, 48)), "down": normal(random, (48, 8))}
    model = build(MLP, tensors)
    model.compile("--tensor-parallel", 3)
    inputs = model.rank_flags([{}, {}, {"x": tensors["x"] + 1}])
    refused(3, ["model.plan", *inputs], "same inputs", "'x'", "on rank 2")
