"""Draining, ranks and their failures."""

import os
import signal
import socket
from pathlib import Path

import pytest
import tilefuse
from tilefuse.text import TextGenerator

from tests.real.serving.load import SMALL_POOL, make_cases, run_load
from tests.real.serving.server import ENDLESS, events_of, refusal, save_tiny_plan, serving, wait_until

MPIRUN = "mpirun", "--oversubscribe", "--bind-to", "none", "-n", "2"


def is_listening(server):
    host, port = server.address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def check_drain(server, pid):
    """One sequence runs at a time, so the second request cannot end before the first has left."""
    with server.sending(ENDLESS) as first:
        wait_until(lambda: server.metric("tilefuse_requests_running") == 1)
        with server.sending(ENDLESS | {"max_tokens": 30, "stream": True}) as second:
            events = events_of(second.getresponse())
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not is_listening(server))
            first.close()
            *chunks, last = events
    assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), last) == ("a" * 30, None)
    assert server.status() == 0, server.log()


def test_sigterm_drains(tiny_plan):
    with serving(tiny_plan, "--max-sequences", 1) as server:
        check_drain(server, server.process.pid)


def test_draining_has_a_limit(tiny_plan):
    with serving(tiny_plan, "--drain-seconds", 1) as server, server.sending(ENDLESS) as connection:
        wait_until(lambda: server.metric("tilefuse_requests_running") == 1)
        server.process.terminate()
        assert (connection.getresponse().status, server.status()) == (503, 0)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_tiny_plan(tmp_path_factory.mktemp("sharded"), tensor_parallel=2)


def process_of_rank(server, rank):
    tasks = Path(f"/proc/{server.process.pid}/task")
    children = [int(pid) for file in tasks.glob("*/children") for pid in file.read_text().split()]
    variable = f"OMPI_COMM_WORLD_RANK={rank}".encode()
    [pid] = (pid for pid in children if variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
    return pid


def test_ranks_serve_together(sharded):
    cases = make_cases(sharded, 16)
    library = TextGenerator(tilefuse.Generator(tilefuse.Plan.load(sharded), threads=1))
    with serving(sharded, *SMALL_POOL, launcher=MPIRUN) as server:
        assert set(run_load(server, cases, range(32), malformed=0.2)) == {"served", "left", "refused"}
        options = {"grammar": "start: /[a-z]{9}/", "temperature": 1}
        [choice] = server.complete(prompt="a", **options)["choices"]
        assert choice["text"] == library.generate("a", raw=True, seed=choice["seed"], **options)
        server.wait_until_idle()


def test_ranks_drain_together(sharded):
    with serving(sharded, "--max-sequences", 1, launcher=MPIRUN) as server:
        check_drain(server, process_of_rank(server, 0))


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_rank_that_dies_ends_the_server_with_an_error(sharded, is_busy):
    with serving(sharded, launcher=MPIRUN) as server, server.sending(ENDLESS if is_busy else b""):
        wait_until(lambda: server.metric("tilefuse_requests_running") == is_busy)
        os.kill(process_of_rank(server, 1), signal.SIGKILL)
        assert server.status() != 0 and "rank 1" in server.log()
        wait_until(lambda: not is_listening(server))


def test_another_number_of_ranks_is_refused(tiny_plan):
    assert "the plan is for 1 ranks, but is run on 2" in refusal(tiny_plan, launcher=MPIRUN)
