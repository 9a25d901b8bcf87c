from __future__ import annotations

from tilefuse import _native
from tilefuse._error import Error


class Communicator:
    """One process's connection to the others of its MPI job. All must make the same calls in turn."""

    def __init__(self, _connected: _native.Communicator, /) -> None:
        if not isinstance(_connected, _native.Communicator):
            raise Error("invalid_argument", "a Communicator comes from Communicator.for_mpi")
        self._native = _connected

    @staticmethod
    def is_under_launcher() -> bool:
        """Whether mpirun, or another launcher that speaks PMIx, has started this process."""
        return _native.Communicator.is_under_launcher()

    @staticmethod
    def for_mpi(timeout_seconds: float = 300) -> Communicator:
        """A rank that waits longer than the timeout, in any one exchange, ends them all."""
        return Communicator(_native.Communicator.for_mpi(timeout_seconds))

    @property
    def rank(self) -> int:
        return self._native.rank()

    @property
    def size(self) -> int:
        return self._native.size()

    def all_gather(self, own: bytes) -> list[bytes]:
        """Every rank's bytes, in rank order."""
        return self._native.all_gather(own)

    def abort(self, cause: str) -> None:
        """Tells the others that this rank has failed."""
        self._native.abort(cause)
