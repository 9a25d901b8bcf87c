from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilefuse import _native
from tilefuse._arrays import check_writable
from tilefuse._integers import to_integer
from tilefuse._plan import Plan, native_plan
from tilefuse._values import Interface


class Session:
    """Runs a plan. Threads that share a session take turns, and it stays usable after a run has failed."""

    def __init__(self, plan: Plan, *, threads: int | None = None, seed: int | None = None) -> None:
        """`threads` is for each rank. By default the cores are shared out.

        Random operators draw anew in each run and each turn of a loop. With a `seed`, from 0 to 2**64 - 1,
        that series of draws repeats in a new session. A node with a `seed` attribute follows that instead.
        """
        self._runner = PlanRunner(plan, threads, seed)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Gives new arrays by name, in the plan's order. Dense inputs are read where they lie.

        A sequence is a list of arrays, an empty optional is None, and a sequence of maps is a list of dicts.
        """
        return dict(zip(self._runner.interface.output_names, self._runner.run(inputs)))


def running_options(threads: int | None, seed: int | None) -> dict[str, int | None]:
    return {"threads": to_integer(threads, "threads"), "seed": to_integer(seed, "seed")}


class PlanRunner:
    """Takes a model's inputs by name, and gives its outputs in order."""

    def __init__(self, plan: Plan, threads: int | None, seed: int | None) -> None:
        compiled = native_plan(plan)
        self._native = _native.Session(compiled, **running_options(threads, seed))
        self._pools = [name for name, _, _, _, is_updated in compiled.inputs() if is_updated]
        self.interface = Interface(compiled.model())

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        new_strings: dict[str, int] = {}
        arrays = self.interface.encode(feed, new_strings)
        for name in self._pools:
            check_writable(feed[name], name)
        return self.interface.decode(self._native.run(arrays), new_strings)
