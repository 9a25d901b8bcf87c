"""Under mpirun, rank 0 serves HTTP, and the others repeat its calls to the generator."""

from __future__ import annotations

import pickle
from typing import Any

from tilefuse import Communicator, Generator, GeneratorStatistics, Progress

# Ranks that hear nothing for the communicator's timeout take rank 0 for stalled.
HEARTBEAT_SECONDS = 1


class Leader:
    """Rank 0's generator. Before each step, it sends the calls that have succeeded since the last."""

    def __init__(self, generator: Generator, communicator: Communicator) -> None:
        self._generator, self._communicator = generator, communicator
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []

    def add(self, *arguments: Any, **options: Any) -> int:
        return int(self._call("add", *arguments, **options))

    def allow(self, *arguments: Any) -> None:
        self._call("allow", *arguments)

    def cancel(self, sequence: int) -> None:
        self._call("cancel", sequence)

    def step(self) -> list[Progress]:
        self._communicator.all_gather(pickle.dumps(self._calls))
        self._calls.clear()
        return self._generator.step()

    def statistics(self) -> GeneratorStatistics:
        return self._generator.statistics()

    def dismiss(self) -> None:
        self._communicator.all_gather(b"")

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        result = getattr(self._generator, name)(*arguments, **options)
        self._calls.append((name, arguments, options))
        return result


def follow(generator: Generator, communicator: Communicator) -> None:
    """Until rank 0 dismisses the others. Pickles come only from it, and never from a client."""
    while message := communicator.all_gather(b"")[0]:
        for name, arguments, options in pickle.loads(message):
            getattr(generator, name)(*arguments, **options)
        generator.step()
