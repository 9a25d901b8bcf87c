from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._arrays import SupportsDLPack, check_writable, dtype_named, from_tensor, to_dense
from tilefuse._error import Error
from tilefuse._integers import to_integer
from tilefuse._plan import Plan, native_plan


class Session:
    """Runs a plan. Threads that share a session take turns, and it stays usable after a run has failed."""

    def __init__(self, plan: Plan, *, threads: int | None = None, seed: int | None = None) -> None:
        """`threads` is for each rank. By default the cores are shared out.

        Random operators draw anew in each run and each turn of a loop. With a `seed`, from 0 to 2**64 - 1,
        that series of draws repeats in a new session. A node with a `seed` attribute follows that instead.
        """
        compiled = native_plan(plan)
        self._native = _native.Session(
            compiled, threads=to_integer(threads, "threads"), seed=to_integer(seed, "seed")
        )
        self._inputs = [(name, dtype_named(kind), bits) for name, kind, bits, *_ in compiled.inputs()]
        self._outputs = [(name, dtype_named(kind), bits) for name, kind, bits, *_ in compiled.outputs()]
        self._names = {name for name, _, _ in self._inputs}
        self._pools = [name for name, _, _, _, is_updated in compiled.inputs() if is_updated]

    def run(
        self, inputs: Mapping[str, NDArray[Any] | np.generic | SupportsDLPack]
    ) -> dict[str, NDArray[Any]]:
        """Gives new arrays by name, in the plan's order. Dense inputs are read where they lie."""
        if not hasattr(inputs, "keys") or inputs.keys() != self._names:
            raise Error("invalid_argument", self._explain_names(inputs))
        for name in self._pools:
            check_writable(inputs[name], name)
        arrays = [to_dense(inputs[name], name, dtype, bits) for name, dtype, bits in self._inputs]
        return {
            name: from_tensor(tensor, dtype, bits)
            for (name, dtype, bits), tensor in zip(self._outputs, self._native.run(arrays))
        }

    def _explain_names(self, inputs: object) -> str:
        names = [name for name, _, _ in self._inputs]
        if not isinstance(inputs, Mapping):
            return f"the inputs are a {type(inputs).__name__}, but must map the names {names} to arrays"
        if unknown := [name for name in inputs if name not in self._names]:
            return f"the model has no input {unknown[0]!r}; its inputs are {names}"
        return "missing inputs: " + ", ".join(repr(name) for name in names if name not in inputs)
