"""The two ways to run the command on several ranks. Each is called with their number and the words."""

import contextlib
import os
import subprocess

MPI_VARIABLES = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Shared memory alone, so that no network is touched.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    # For the sanitizers: Open MPI would overwrite their munmap, and does not free all that it allocates.
    "OMPI_MCA_memory": "^patcher",
    "LSAN_OPTIONS": "detect_leaks=0",
}
# Only a hang takes this long.
HANG_SECONDS = 120


class Threads:
    """Ranks as threads of one process."""

    def __init__(self, tilefuse):
        self.tilefuse = tilefuse

    def __call__(self, ranks, *words, status=0):
        return self.tilefuse(*words, "--ranks", ranks, status=status, timeout=HANG_SECONDS)


class Mpirun:
    """Ranks as processes."""

    def __init__(self, command, folder):
        self.command, self.folder = command, folder

    def __call__(self, ranks, *words, status=0):
        with self.start("-n", ranks, self.command, *words) as job:
            return self.finish(job, status)

    def each(self, *words_of_ranks, status=0):
        """Starts one rank for each list of words."""
        words = [word for words in words_of_ranks for word in (":", "-n", 1, self.command, *words)]
        with self.start(*words[1:]) as job:
            return self.finish(job, status)

    @contextlib.contextmanager
    def start(self, *words):
        """`words` are mpirun's own."""
        with subprocess.Popen(
            ["mpirun", "--oversubscribe", "--bind-to", "none", *map(str, words)],
            cwd=self.folder,
            env={**os.environ, **MPI_VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as job:
            try:
                yield job
            finally:
                job.terminate()  # If it were killed, it would leave its ranks running.

    @staticmethod
    def finish(job, status=0):
        stdout, stderr = job.communicate(timeout=HANG_SECONDS)
        assert job.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(job.args, status, stdout, stderr)
