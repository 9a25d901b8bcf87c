"""Two hosts of two ranks each, joined by TCP. The hosts are network namespaces."""

import os
import subprocess

import numpy as np
import pytest

from tests.command.codes import assert_close, normal, product
from tests.command.launchers import HANG_SECONDS, MPI_VARIABLES
from tests.command.model import assert_same_bits, collectives
from tools.hosts import Hosts, HostsUnavailableError

HOSTS = 2
RANKS = 4


@pytest.fixture
def hosts():
    try:
        with Hosts(HOSTS) as hosts:
            yield hosts
    except HostsUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def run_on_hosts(hosts, threads, command, tmp_path, monkeypatch):
    """Runs the saved plan, and gives its output if every rank has the bits that ranks as threads have."""
    monkeypatch.chdir(tmp_path)

    def launch(ranks, *words):
        job = [*hosts.mpirun(ranks // HOSTS), command, *words]
        subprocess.run(job, env={**os.environ, **MPI_VARIABLES}, check=True, timeout=HANG_SECONDS)

    def run(model, feeds):
        y = model.run_together(launch, feeds, file="model.plan")
        assert_same_bits(y, model.run_together(threads, feeds, file="model.plan"))
        # No sum can be made with less. Starting the job takes only about 20 KB.
        assert min(hosts.bytes_sent()) >= y.nbytes
        return y

    return run


# Between hosts, 0 means several.
@pytest.mark.parametrize("turns", [0, 5])
def test_fused_matmul_and_all_reduce(build, run_on_hosts, random, turns):
    x, w = normal(random, (RANKS, 515, 256)), normal(random, (256, 1030))
    model = build("part = MatMul(x, w) y = ai.tilefuse.AllReduce(part)", {"x": x[0], "w": w})
    assert collectives(model.inspect("--comm-turns", turns)) == ["MatMulAllReduce"]
    assert_close(run_on_hosts(model, [{"x": part} for part in x]), product(x, w).sum(0))


def test_tensor_parallel_mlp(build, run_on_hosts, random):
    x, bias = normal(random, (300, 256)), normal(random, 256)
    up, down = normal(random, (256, 1000)) / 16, normal(random, (1000, 256)) / 32
    model = build(
        "wide = MatMul(x, up) hidden = Relu(wide) narrow = MatMul(hidden, down) y = Add(narrow, bias)",
        {"x": x, "up": up, "down": down, "bias": bias},
    )
    assert collectives(model.inspect("--tensor-parallel", RANKS)) == ["MatMulAllReduce"]
    assert_close(run_on_hosts(model, [{}] * RANKS), product(np.maximum(product(x, up), 0), down) + bias)
