from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilefuse import _native
from tilefuse._arrays import dtype_named
from tilefuse._error import Error


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A size that varies is a symbol's name, or for an output a formula such as "2*n"."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    is_updated: bool = False  # Whether a run writes to this input, as it does to a paged cache.


@dataclass(frozen=True)
class Divergence:
    """How far quantizing moved the first float output. A row is a vector along that output's last axis."""

    rows: int
    relative_error: float
    cosine: float
    agreement: float  # The share of rows whose largest element is still the same one.
    # For a decoder.
    kl: float | None = None
    perplexity: float | None = None
    original_perplexity: float | None = None


class Plan:
    """A compiled model, from `tilefuse.compile` or `Plan.load`. It is immutable."""

    def __init__(self, _compiled: _native.Plan, /) -> None:
        if not isinstance(_compiled, _native.Plan):
            raise Error("invalid_argument", "a Plan comes from tilefuse.compile or Plan.load")
        self._native = _compiled

    @staticmethod
    def load(path: str | os.PathLike[str], *, verify_weights: bool = False) -> Plan:
        """The first session reads and checks the weights, or with `verify_weights` this call does."""
        return Plan(_native.Plan.load(Path(path), bool(verify_weights)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """The file appears whole or not at all, and never replaces a model or its data."""
        self._native.save(Path(path))

    @property
    def inputs(self) -> list[TensorInfo]:
        return [
            TensorInfo(name, dtype_named(kind), shape, is_updated)
            for name, kind, _, shape, is_updated in self._native.inputs()
        ]

    @property
    def outputs(self) -> list[TensorInfo]:
        return [
            TensorInfo(name, dtype_named(kind), shape, is_updated)
            for name, kind, _, shape, is_updated in self._native.outputs()
        ]

    @property
    def metadata(self) -> dict[str, str]:
        """The model's `metadata_props`."""
        return dict(self._native.model()["metadata"])

    @property
    def divergence(self) -> Divergence | None:
        """Of a calibrated plan, on the samples that were held out."""
        fields = self._native.divergence()
        return None if fields is None else Divergence(*fields)

    @property
    def files(self) -> dict[str, bytes]:
        """Those that a decoder needs for text, such as tokenizer.json, by name."""
        return self._native.files()

    @property
    def generates(self) -> bool:
        """Whether it is a decoder that was compiled with `paged_kv=True`."""
        return self._native.unpaged_reason() is not None

    @property
    def unpaged_reason(self) -> str | None:
        """Why such a decoder's cache could not be paged, if it could not."""
        return self._native.unpaged_reason() or None

    @property
    def ranks(self) -> int:
        """Those of a tensor-parallel plan, and 1 for any other."""
        return self._native.ranks()


def native_plan(plan: Plan) -> _native.Plan:
    if not isinstance(plan, Plan):
        problem = f"expected a Plan, from tilefuse.compile or Plan.load, but got a {type(plan).__name__}"
        raise Error("invalid_argument", problem)
    return plan._native
