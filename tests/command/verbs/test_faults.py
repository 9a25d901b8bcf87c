"""Kills, full disks, too little memory, and the stated limits."""

import functools
import os
import resource
import signal
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def earlier_plan(build, random):
    """Leaves a small plan, and in its model's place one whose plan takes 64 MB."""
    small = build("y = Neg(x)", {"x": np.ones(2, np.float32)})
    small.compile()
    build(
        "y = MatMul(x, w)",
        {"x": np.ones((1, 4096), np.float32), "w": random.random((4096, 4096), np.float32)},
    )
    return small.plan_bytes()


def is_writing(pid, folder):
    """Whether the process has a file of the folder open for writing."""
    links = Path(f"/proc/{pid}/fd").iterdir()
    return any(link.readlink().parent == folder and link.lstat().st_mode & stat.S_IWUSR for link in links)


def test_a_kill_while_writing_leaves_the_earlier_plan_and_nothing_else(command, tmp_path, earlier_plan):
    with subprocess.Popen([command, "compile", "model.onnx", "-o", "model.plan"], cwd=tmp_path) as process:
        # It runs only between two looks, so it cannot finish unseen.
        while True:
            process.send_signal(signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            if is_writing(process.pid, tmp_path):
                break
            process.send_signal(signal.SIGCONT)
            time.sleep(0.0002)
        process.kill()
    assert (tmp_path / "model.plan").read_bytes() == earlier_plan
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.plan"]


def test_a_write_that_runs_out_of_room_leaves_the_earlier_plan(tilefuse, tmp_path, earlier_plan):
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    complaint = tilefuse("compile", "model.onnx", "-o", "model.plan", status=1, preexec_fn=limit).stderr
    assert "cannot write 'model.plan'" in complaint
    assert (tmp_path / "model.plan").read_bytes() == earlier_plan
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.plan"]


@pytest.mark.parametrize("megabytes", [40, 100])
def test_too_little_memory_is_an_error(tilefuse, command, tmp_path, earlier_plan, megabytes):
    if "sanitize" in Path(command).parts:
        pytest.skip("AddressSanitizer cannot start under a limit on memory")
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (megabytes << 20, megabytes << 20))
    complaint = tilefuse("compile", "model.onnx", "-o", "model.plan", status=1, preexec_fn=limit).stderr
    assert "out of memory" in complaint or "cannot allocate" in complaint
    assert (tmp_path / "model.plan").read_bytes() == earlier_plan


def nested_ifs(depth):
    inner = f"y{depth} = Neg(x)"
    for level in reversed(range(depth)):
        inner = f"""y{level} = If<then_branch = a () => (y{level + 1}) {{ {inner} }},
                                  else_branch = b () => (z) {{ z = Abs(x) }}>(c)"""
    return f"(float[1] x, bool c) => (y0) {{ {inner} }}"


def doubling_calls(depth):
    functions = '<domain: "f"> F0 (a) => (b) { b = Neg(a) }'
    for level in range(depth):
        functions += f'<domain: "f"> F{level + 1} (a) => (b) {{ t = f.F{level}(a)  b = f.F{level}(t) }}'
    return f"(float[1] x) => (y) {{ y = f.F{depth}(x) }} {functions}"


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (nested_ifs(33), "nest over 32 deep"),
        (nested_ifs(3000), "nest"),
        (doubling_calls(40), "over 2000000 nodes"),
        (f"(float[{', '.join('1' * 13)}] x) => (y) {{ y = Neg(x) }}", "12"),
        ("(float[16777216, 16777216] x) => (y) { y = Neg(x) }", "2^47 bytes"),
    ],
    ids=["graphs", "deep text", "nodes", "rank", "bytes"],
)
def test_past_a_limit_comes_a_refusal(tilefuse, tmp_path, graph, complaint):
    (tmp_path / "model.onnxtxt").write_text(f'<ir_version: 10, opset_import: ["" : 17]> model {graph}')
    assert complaint in tilefuse("inspect", "model.onnxtxt", status=1, timeout=60).stderr


def test_a_huge_constant_is_not_folded(build):
    tensors = {
        "x": np.zeros(1, np.int64),
        "start": np.array(0),
        "end": np.array(1 << 33),
        "step": np.array(1),
    }
    report = build("r = Range(start, end, step)  s = Cast<to = 1>(r)  y = Gather(s, x)", tensors).inspect()
    assert report["weight_bytes"] < 1000
