from __future__ import annotations

import collections.abc
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._integers import to_integer, to_tokens
from tilefuse._plan import Plan, native_plan

if TYPE_CHECKING:
    from typing_extensions import TypeAlias, Unpack

    Tokens: TypeAlias = "Sequence[int] | NDArray[np.integer[Any]]"

Finish = Literal["length", "stop", "invalid_logits", "failed"]

# The reader of the sequences from `add`. Each stream is another.
_STEP = 0


class RequestOptions(TypedDict, total=False):
    max_new_tokens: int | None
    stop_tokens: Sequence[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int | None


@dataclass(frozen=True)
class Progress:
    """New tokens of one sequence, and why it has ended, if it has. Later releases may add reasons."""

    sequence: int
    tokens: list[int]
    finish: Finish | None
    seed: int | None = field(default=None, compare=False)
    """The request's seed, or the fresh one that it took. None if it draws nothing, as at temperature 0."""
    error: str | None = None
    """Why the model could not run on this sequence, if `finish` is "failed". The others go on."""


@dataclass(frozen=True)
class GeneratorStatistics:
    """Totals since the generator was made. A step that does both kinds of work shares its time by rows."""

    steps: int
    prompt_tokens: int
    prompt_seconds: float
    decoded_tokens: int
    """All new tokens but each sequence's first, which comes with its prompt."""
    decode_seconds: float
    drafted_tokens: int
    accepted_tokens: int
    cache_bytes: int


class Generator:
    """Generates from a plan that was compiled with `paged_kv=True`.

    Any number of threads and streams may share one. Their sequences then share its steps.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        threads: int | None = None,
        kv_blocks: int | None = None,
        kv_block_size: int | None = None,
        max_sequences: int | None = None,
        prompt_chunk: int | None = None,
        speculate: int = 0,
    ) -> None:
        """None of the options changes a token."""
        self._native = _native.Generator(
            native_plan(plan),
            threads=to_integer(threads, "threads"),
            kv_blocks=to_integer(kv_blocks, "kv_blocks"),
            kv_block_size=to_integer(kv_block_size, "kv_block_size"),
            max_sequences=to_integer(max_sequences, "max_sequences"),
            prompt_chunk=to_integer(prompt_chunk, "prompt_chunk"),
            speculate=to_integer(speculate, "speculate"),
        )
        self._vocabulary_size, self._context_length = self._native.limits()
        self._readers = itertools.count(_STEP + 1)

    @property
    def vocabulary_size(self) -> int:
        return self._vocabulary_size

    @property
    def context_length(self) -> int:
        """The most tokens, given and new, that the model and the pool allow one sequence."""
        return self._context_length

    def generate(self, prompts: Iterable[Tokens], **options: Unpack[RequestOptions]) -> list[Progress]:
        """Gives all the new tokens of each prompt, in their order. The options are those of `add`.

        A prompt that the model cannot run does not raise: its result has the finish "failed", and an `error`.
        """
        tokens: dict[int, list[int]] = {}
        latest: dict[int, Progress] = {}
        stream = self.stream(prompts, **options)
        try:
            for progress in stream:
                tokens.setdefault(progress.sequence, []).extend(progress.tokens)
                latest[progress.sequence] = progress
        finally:
            stream.close()  # A traceback would keep it open.
        return [replace(latest[index], tokens=tokens[index]) for index in sorted(tokens)]

    def stream(
        self, prompts: Iterable[Tokens], **options: Unpack[RequestOptions]
    ) -> collections.abc.Generator[Progress, None, None]:
        """Yields tokens as they come, with `sequence` as the place in `prompts`.

        It starts when it is first read. Closing or dropping it cancels what has not ended.
        """
        reader = next(self._readers)
        try:
            places = {self._add(reader, prompt, **options): place for place, prompt in enumerate(prompts)}
            while places:
                self._native.advance(reader)
                for sequence, tokens, finish, seed, error in self._native.read(reader):
                    place = places.pop(sequence) if finish else places[sequence]
                    yield Progress(place, tokens, finish, seed, error)
        finally:
            self._native.cancel(reader, None)

    def add(self, prompt: Tokens, **options: Unpack[RequestOptions]) -> int:
        """Adds a sequence for `step` to report on, and gives its number.

        max_new_tokens: by default 256, or as many as the model and the pool have room for.
        stop_tokens: the sequence ends with the first of these, which is its last token.
        temperature: 0, the default, always takes the likeliest token.
        top_k: draws only from this many of the likeliest tokens; 0 means all.
        top_p: of those, draws only from the fewest that hold this share of their probability.
        seed: the same seed gives the same tokens, whatever else is being generated. With None, the default,
            each sequence takes a fresh seed, and reports it as `Progress.seed`.
        """
        return self._add(_STEP, prompt, **options)

    def cancel(self, sequence: int) -> None:
        """Drops a sequence from `add` and frees its blocks. `step` reports no more on it."""
        self._native.cancel(_STEP, operator.index(sequence))

    def step(self) -> list[Progress]:
        """Runs the model once, and reports on the sequences from `add` that have new tokens or have ended.

        If streams have made such progress since the last call, it reports that instead.
        """
        # As two calls, so that Ctrl-C during the first leaves its tokens for the next step.
        self._native.advance(_STEP)
        return [Progress(*entry) for entry in self._native.read(_STEP)]

    def is_idle(self) -> bool:
        """Whether every sequence has ended, and `step` has no more to report."""
        return self._native.is_idle(_STEP)

    def statistics(self) -> GeneratorStatistics:
        return GeneratorStatistics(**self._native.statistics())

    def _add(self, reader: int, prompt: Tokens, **options: Unpack[RequestOptions]) -> int:
        defaults = dict.fromkeys(RequestOptions.__annotations__)
        if unknown := [name for name in options if name not in defaults]:
            raise TypeError(f"there is no option {unknown[0]!r}; the options are {', '.join(defaults)}")
        request: dict[str, object] = {**defaults, **options, "prompt": to_tokens(prompt, "prompt")}
        if request["stop_tokens"] is not None:
            request["stop_tokens"] = to_tokens(request["stop_tokens"], "stop_tokens")
        for name in "max_new_tokens", "top_k", "seed":
            request[name] = to_integer(request[name], name)
        return self._native.add(reader, **request)
