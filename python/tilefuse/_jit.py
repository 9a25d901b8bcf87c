from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._arrays import check_writable, to_numbered
from tilefuse._compile import Model, check_keywords, numbered_samples, serialized, text_options
from tilefuse._session import running_options
from tilefuse._values import Interface

_MOST_OVERRIDES = 8


class JitRunner:
    """As PlanRunner, for a model: it compiles again when a run needs another plan."""

    def __init__(self, native: _native.JitSession) -> None:
        self._native = native
        self._compilations = native.compilations()
        self._pools = native.pools()
        # It does not refer to this object, which would then outlive its last user until a collection.
        self._overriding = functools.lru_cache(_MOST_OVERRIDES)(
            lambda names: JitRunner(native.with_options(text_options({"keep_inputs": names})))
        )
        self.interface = Interface(native.model())
        self._overridable = frozenset(value.name for value in self.interface.overridable)

    @staticmethod
    def of(
        model: Model,
        options: Mapping[str, object],
        *,
        optional_dims: Mapping[str, int] | None = None,
        initializers: Mapping[str, NDArray[Any]] | None = None,
        threads: int | None = None,
        seed: int | None = None,
    ) -> JitRunner:
        """`options` are the keywords of `compile`. The next two are as in ModelOptions."""
        check_keywords(options)
        source = Path(model) if isinstance(model, (str, os.PathLike)) else serialized(model)
        arrays = [(name, *to_numbered(array, name)) for name, array in (initializers or {}).items()]
        running = running_options(threads, seed)
        texts, samples = text_options(options), numbered_samples(model, options)
        return JitRunner(
            _native.JitSession(source, texts, dict(optional_dims or {}), arrays, samples, **running)
        )

    def with_options(self, options: Mapping[str, object]) -> JitRunner:
        """The same model, with these on top of the earlier ones."""
        return JitRunner(self._native.with_options(text_options(options)))

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        if (
            self._overridable
            and isinstance(feed, Mapping)
            and (names := self._overridable.intersection(feed))
        ):
            return self._overriding(names).run(feed)
        new_strings: dict[str, int] = {}
        arrays = self.interface.encode(feed, new_strings)
        for name in self._pools:
            check_writable(feed[name], name)
        tensors = self._native.run(arrays)
        # Only a plan can tell all about the outputs.
        if (compilations := self._native.compilations()) != self._compilations:
            self.interface = Interface(self._native.model())
            self._compilations = compilations
        return self.interface.decode(tensors, new_strings)
