"""Under any launcher, ranks join each other in time or fail. None reduces alone."""

import contextlib
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

from tests.command.launchers import HANG_SECONDS, MPI_VARIABLES, Mpirun

SUM = "y = ai.tilefuse.AllReduce(x)"
X = np.float32([[1, 2]])
# What each gives the first or the second of two processes.
OTHER_LAUNCHERS = {
    "mpich": {"PMI_RANK": "0", "PMI_SIZE": "2"},
    "mpich with a port": {"PMI_ID": "1", "PMI_PORT": "localhost:1"},
    "srun": {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"},
    "flux": {"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"},
    "aprun": {"ALPS_APP_PE": "1"},
    "the first of aprun's": {"ALPS_APP_PE": "0"},
    "pals, with a host for each": {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1"},
    "mpich with a port, and a host for each": {"PMI_ID": "0", "MPI_LOCALNRANKS": "1"},
    "torchrun": {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"},
}
MPICH = os.environ | OTHER_LAUNCHERS["mpich"]


@pytest.fixture(autouse=True)
def x(tmp_path):
    np.save(tmp_path / "x.npy", X)


@pytest.mark.parametrize("launcher_name", OTHER_LAUNCHERS)
def test_an_all_reduce_is_refused(build, tilefuse, tmp_path, launcher_name):
    build(SUM, {"x": X})
    environment = os.environ | OTHER_LAUNCHERS[launcher_name]
    result = tilefuse("run", "model.onnx", "-i", "x.npy", "-o", "out", env=environment, status=1)
    assert "one of several" in result.stderr
    assert "mpirun" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "words",
    [
        "run model.plan -i x.npy --ranks 1",
        "run model.onnx -i x.npy --reference",
        "bench model.plan",
        "compare model.onnx model.plan",
    ],
)
def test_no_verb_reduces_alone(build, tilefuse, words):
    build(SUM, {"x": X}).compile()
    assert "PMI_SIZE=2" in tilefuse(*words.split(), env=MPICH, status=1).stderr


def test_the_library_does_not_reduce_alone(build, mpirun, tmp_path):
    build(SUM, {"x": X})
    words = [sys.executable, "-c", "import tilefuse; tilefuse.InferenceSession('model.onnx')"]
    result = subprocess.run(words, cwd=tmp_path, env=MPICH, capture_output=True, text=True, check=False)
    assert "PMI_SIZE=2" in result.stderr
    with mpirun.start("-n", 2, *words) as job:
        assert "OMPI_COMM_WORLD_SIZE=2" in mpirun.finish(job, status=1).stderr


def test_mpi_does_not_pass_one_process_off_as_the_job(build, tilefuse):
    """With PMIx's variable and no server behind it, MPI finds no other process."""
    build(SUM, {"x": X})
    environment = MPICH | MPI_VARIABLES | {"PMIX_RANK": "0"}
    result = tilefuse("run", "model.onnx", "-i", "x.npy", env=environment, status=1, timeout=HANG_SECONDS)
    assert "MPI has found no other rank" in result.stderr


@pytest.mark.parametrize("flags", ["-o out/{rank}", "--tensor-parallel 2"])
def test_a_process_does_not_take_itself_for_all_the_ranks(build, tilefuse, flags):
    build("y = Neg(x)", {"x": X})
    words = ["run", "model.onnx", "-i", "x.npy", *flags.split()]
    assert "PMI_SIZE=2" in tilefuse(*words, env=MPICH, status=1).stderr
    tilefuse(*words, "--ranks", 2, env=MPICH)


@pytest.mark.parametrize(
    ("nodes", "variables"),
    [
        ("y = Identity(x)", OTHER_LAUNCHERS["srun"]),
        (SUM, {"PMI_RANK": "0", "PMI_SIZE": "1"}),
        (SUM, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}),
    ],
    ids=["no collective", "a job of one", "a batch script"],
)
def test_a_process_that_needs_no_other_runs(build, tilefuse, tmp_path, nodes, variables):
    build(nodes, {"x": X})
    tilefuse("run", "model.onnx", "-i", "x.npy", "-o", ".", env=os.environ | variables)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), X)


def full_pipe(path):
    """Gives a descriptor that keeps it open."""
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(pipe, bytes(4096))
    return pipe


def test_starting_and_ending_mpi_have_the_timeout(build, command, mpirun, tmp_path):
    """Rank 0 stalls before each of the calls. The jobs run at once, since each waits for 10 s."""
    build(SUM, {"x": X})
    run = [command, "run", "model.onnx", "-i", "x.npy", "--timeout", "5"]
    start_mpi = "ctypes.CDLL('libmpi.so', ctypes.RTLD_GLOBAL).MPI_Init(None, None)"
    stalls = {
        "joined the job": ["sleep", 1000],
        "made their communicator": [
            sys.executable,
            "-c",
            f"import ctypes, time; {start_mpi}; time.sleep(1000)",
        ],
        "ended": ["sh", "-c", f"exec {shlex.join(run)} > pipe"],  # It cannot print its summary.
    }
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, full_pipe(tmp_path / "pipe"))
        jobs = {
            goal: stack.enter_context(mpirun.start("-n", 1, *words, ":", "-n", 1, *run))
            for goal, words in stalls.items()
        }
        for goal, job in jobs.items():
            assert f"not all had {goal} after 10 s" in Mpirun.finish(job, status=1).stderr
