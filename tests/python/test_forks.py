"""What a forked child can do with what its parent made, whatever the parent's other threads were doing."""

import textwrap

import pytest

from tests.python.common import DECODER, ROOT, python

# The alarm ends a child that hangs. `work` goes on in another thread for as long as children are forked.
PRELUDE = f"""
import os, signal, threading, traceback, numpy as np, tilefuse

DECODER, LAYER = {str(DECODER)!r}, "models/encoder_layer.onnxtxt"
def rows(count):
    return {{"x": np.ones((1, count, 256), "f"), "mask": np.ones((1, count), int)}}

def in_child(body):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            os.write(1, f"{{body()}}\\n".encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    assert os.wait()[1] == 0

def fork_during(work, body):
    turns, done = threading.Semaphore(0), threading.Event()
    def serve():
        while not done.is_set():
            turns.release()
            work()
    thread = threading.Thread(target=serve)
    thread.start()
    try:
        for _ in range(10):
            turns.acquire()
            in_child(body)
    finally:
        done.set()
        thread.join()

def or_refusal(body):
    try:
        return body()
    except tilefuse.Error as error:
        return "refused" if "fork" in str(error) else error
"""


def lines_of(code):
    output, errors = python("-c", PRELUDE + textwrap.dedent(code), cwd=ROOT)
    assert "Traceback" not in errors, errors
    return output.splitlines()


@pytest.mark.parametrize(("ranks", "outcome"), [(1, "True"), (2, "refused")])
def test_a_session_that_another_thread_is_running(ranks, outcome):
    code = f"""
        session = tilefuse.Session(tilefuse.compile(LAYER, tensor_parallel={ranks}))
        expected = session.run(rows(2))["y"]
        fork_during(
            lambda: [session.run(rows(count)) for count in (200, 1, 300)],
            lambda: or_refusal(lambda: np.array_equal(session.run(rows(2))["y"], expected)),
        )"""
    assert lines_of(code) == [outcome] * 10


def test_a_generator_that_another_thread_is_using():
    code = """
        plan = tilefuse.compile(DECODER, paged_kv=True)
        shared = tilefuse.Generator(plan)
        expected = shared.generate([[1, 2]], max_new_tokens=4)
        def agrees(generator):
            return generator.generate([[1, 2]], max_new_tokens=4) == expected
        fork_during(
            lambda: shared.generate([[3] * 100] * 8, max_new_tokens=2),
            lambda: (or_refusal(lambda: agrees(shared)), agrees(tilefuse.Generator(plan))),
        )"""
    lines = lines_of(code)
    assert len(lines) == 10
    assert set(lines) <= {"(True, True)", "('refused', True)"}


def test_a_compiler_that_another_thread_is_running():
    code = """
        def answer():
            session = tilefuse.Session(tilefuse.compile(LAYER, quantize="int4"))
            return session.run(rows(2))["y"][0, 0, 0].item()
        fork_during(answer, answer)
        print(answer())"""
    *children, parent = lines_of(code)
    assert children == [parent] * 10


def test_children_take_fresh_seeds_but_keep_a_given_one(save_model, tmp_path):
    model = tmp_path / save_model("() => (y) { y = RandomUniform<shape = [1], dtype = 11>() }")
    code = f"""
        plan = tilefuse.compile({str(model)!r})
        fresh, seeded = tilefuse.Session(plan), tilefuse.Session(plan, seed=1)
        generator = tilefuse.Generator(tilefuse.compile(DECODER, paged_kv=True))
        def draw():
            [sample] = generator.generate([[1]], temperature=1, max_new_tokens=1)
            return f"{{fresh.run({{}})['y'][0]}} {{sample.seed}} {{seeded.run({{}})['y'][0]}}"
        draw()
        in_child(draw)
        in_child(draw)
        print(draw())"""
    columns = zip(*map(str.split, lines_of(code)))
    assert [len(set(column)) for column in columns] == [3, 3, 1]


def test_a_compiler_that_another_thread_is_running_for_the_first_time(save_model, tmp_path):
    """That builds tables which later calls wait for. Each new process forks a little later in the call."""
    model = tmp_path / save_model("(float[2] x) => (y) { y = Neg(x) }")
    code = f"""
        import time
        def work():
            return type(tilefuse.Session(tilefuse.compile({str(model)!r}))).__name__
        def fork_after(seconds):
            threading.Thread(target=work).start()
            time.sleep(seconds)
            in_child(work)
        for turn in range(100):
            in_child(lambda: fork_after(turn * 2e-5))"""
    assert lines_of(code) == ["Session", "None"] * 100
