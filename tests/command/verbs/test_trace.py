"""What `run --trace` writes: its tracks, and the order of its events."""

import json
from collections import defaultdict

import numpy as np
import pytest

from tests.command.codes import assert_close, normal, product

COMPUTE, COMMUNICATION = "compute queue", "communication queue"
FUSED = "p = MatMul(x, w) y = ai.tilefuse.AllReduce(p)"
ROUNDING = 0.002  # Of times in microseconds, which are written to the nanosecond.


def read_tracks(file):
    """For each rank, its tracks by name; and for each of those its events, in order of their start."""
    events = json.loads(file.read_text())["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    ranks = defaultdict(dict)
    for (rank, _), name in names.items():
        assert name not in ranks[rank]
        ranks[rank][name] = []
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        assert event["ts"] >= 0
        assert event["dur"] >= 0
        ranks[event["pid"]][names[event["pid"], event["tid"]]].append(event)
    for tracks in ranks.values():
        for track in tracks.values():
            assert_nested(track)
    return dict(ranks)


def end(event):
    return event["ts"] + event["dur"]


def assert_nested(track):
    """Perfetto drops an event that overlaps another of its track without lying inside it."""
    open_events = []
    for event in track:
        open_events = [other for other in open_events if end(other) > event["ts"] + ROUNDING]
        assert all(end(event) <= end(other) + ROUNDING for other in open_events), event
        open_events.append(event)


def chunks(track):
    return [event for event in track if event["name"].startswith("chunk ")]


def fused(build, random, rows=24, columns=640):
    return build(FUSED, {"x": normal(random, (rows, 64)), "w": normal(random, (64, columns))})


@pytest.mark.parametrize(("rows", "columns"), [(24, 640), (640, 8)], ids=["by columns", "by rows"])
def test_a_chunk_is_sent_only_after_it_was_computed(build, random, launcher, tmp_path, rows, columns):
    model = fused(build, random, rows, columns)
    model.run_together(launcher, [{}] * 3, "--comm-turns", 5, "--repeat", 3, "--trace", "trace.json")
    ranks = read_tracks(tmp_path / "trace.json")
    assert sorted(ranks) == [0, 1, 2]
    for tracks in ranks.values():
        computed, sent = chunks(tracks[COMPUTE]), chunks(tracks[COMMUNICATION])
        for events in computed, sent:
            assert [event["name"] for event in events] == [f"chunk {i}" for i in range(5)]
        assert all(end(first) <= then["ts"] + ROUNDING for first, then in zip(computed, sent))


def test_each_rank_may_have_a_file(build, random, launcher, tmp_path):
    fused(build, random).run_together(launcher, [{}] * 2, "--trace", "trace.{rank}.json")
    for rank in range(2):
        ranks = read_tracks(tmp_path / f"trace.{rank}.json")
        assert list(ranks) == [rank]
        assert ranks[rank][COMMUNICATION]


def test_one_rank_has_its_last_run_and_its_threads(build, random, tmp_path):
    x, w = normal(random, (200, 256)), normal(random, (256, 256))
    model = build("[first] h = MatMul(x, w) [second] y = MatMul(h, w)", {"x": x, "w": w})
    assert_close(model.run("--trace", "trace.json", "--threads", 2, "--repeat", 4), product(product(x, w), w))
    (tracks,) = read_tracks(tmp_path / "trace.json").values()
    first, second = tracks.pop(COMPUTE)
    assert "first" in json.dumps(first)
    assert "second" in json.dumps(second)
    assert end(first) <= second["ts"] + ROUNDING
    assert not tracks.pop(COMMUNICATION, [])
    assert set(tracks) <= {"thread 0", "thread 1"}
    work = [event for track in tracks.values() for event in track]
    assert work
    assert all(first["ts"] <= event["ts"] and end(event) <= end(second) + ROUNDING for event in work)


def test_names_stay_text(tilefuse, save_model, tmp_path):
    name = 'a"}],\\\x1b[2J\n<?'
    model = save_model("(float[1] x) => (y) { y = Neg(x) }", lambda m: setattr(m.graph.node[0], "name", name))
    (tmp_path / model).write_bytes((tmp_path / model).read_bytes().replace(b"<?", b"<\xff"))
    np.save(tmp_path / "x.npy", np.float32([1]))
    tilefuse("run", model, "-i", "x.npy", "--trace", "trace.json")
    (step,) = read_tracks(tmp_path / "trace.json")[0][COMPUTE]
    assert json.dumps(name[:-1] + "\ufffd")[1:-1] in json.dumps(step)


def test_a_trace_that_cannot_be_written_is_an_error(build, random):
    message = fused(build, random).refusal("--ranks", 2, "--trace", "model.onnx/trace.json")
    assert "model.onnx/trace.json" in message
