from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from tilefuse import _native
from tilefuse._arrays import check_writable
from tilefuse._error import Error
from tilefuse._gpu_arrays import GpuInterface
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

    def run(
        self, inputs: Mapping[str, Any], *, outputs_on: Literal["cpu", "cuda"] | None = None
    ) -> dict[str, Any]:
        """Gives new arrays by name, in the plan's order. Dense inputs are read where they lie.

        A sequence is a list of arrays, an empty optional is None, and a sequence of maps is a list of dicts.

        A plan for CUDA also takes arrays in the GPU's memory, through DLPack. Its outputs are then GpuArrays,
        unless `outputs_on` says otherwise.
        """
        return dict(zip(self._runner.interface.output_names, self._runner.run(inputs, outputs_on)))


def running_options(threads: int | None, seed: int | None) -> dict[str, int | None]:
    return {"threads": to_integer(threads, "threads"), "seed": to_integer(seed, "seed")}


class PlanRunner:
    """Takes a model's inputs by name, and gives its outputs in order."""

    def __init__(self, plan: Plan, threads: int | None, seed: int | None) -> None:
        compiled = native_plan(plan)
        self._native = _native.Session(compiled, **running_options(threads, seed))
        self._pools = [name for name, _, _, _, is_updated in compiled.inputs() if is_updated]
        self.interface = Interface(compiled.model())
        self._gpu = GpuInterface(self.interface, self._pools) if compiled.target() == "cuda" else None

    def run(self, feed: Mapping[str, Any], outputs_on: str | None = "cpu") -> list[Any]:
        if outputs_on not in (None, "cpu", "cuda" if self._gpu else "cpu"):
            raise Error(
                "invalid_argument", f'outputs_on is {outputs_on!r}, but must be "cpu" or the plan\'s target'
            )
        borrowed = self._gpu.borrow_inputs(feed) if self._gpu and isinstance(feed, Mapping) else None
        new_strings: dict[str, int] = {}
        arrays = self.interface.encode({**feed, **borrowed} if borrowed else feed, new_strings)
        for name in self._pools:
            if not borrowed or name not in borrowed:
                check_writable(feed[name], name)
        if self._gpu and (outputs_on == "cuda" or (outputs_on is None and borrowed)):
            return self._gpu.run(self._native, arrays)
        return self.interface.decode(self._native.run(arrays), new_strings)
