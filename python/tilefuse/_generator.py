from __future__ import annotations

import collections.abc
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilefuse import _native
from tilefuse._arrays import to_numbered
from tilefuse._communicator import Communicator
from tilefuse._error import Error
from tilefuse._integers import to_integer, to_tokens
from tilefuse._plan import Plan, native_plan

if TYPE_CHECKING:
    from typing_extensions import TypeAlias, Unpack

    Tokens: TypeAlias = "Sequence[int] | NDArray[np.integer[Any]]"
    # Gives the mask for a sequence's next token, from its last one. For the first, that is None.
    Guide: TypeAlias = "Callable[[int | None], NDArray[Any]]"

Finish = Literal["length", "stop", "invalid_logits", "failed"]


class RequestOptions(TypedDict, total=False):
    max_new_tokens: int | None
    stop_tokens: Sequence[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    allowed_tokens: Sequence[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    n: int
    encoder_inputs: Mapping[str, ArrayLike] | None


@dataclass(frozen=True)
class TokenLogprob:
    """By the model's own distribution, before any penalty, bias, mask or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens in its place, the likeliest first."""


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
    cached_tokens: int = field(default=0, compare=False)
    """Those of its prompt that it did not have to compute."""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    """For the prompt's tokens from the second on. All come with the sequence's first Progress."""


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
    cached_tokens: int
    preemptions: int
    # These four are as of now.
    running: int
    waiting: int
    blocks: int
    blocks_in_use: int


class Generator:
    """Generates from a decoder's plan, in batches if that was compiled with `paged_kv=True`.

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
        prefix_cache: bool = True,
        communicator: Communicator | None = None,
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
            prefix_cache=prefix_cache,
            communicator=getattr(communicator, "_native", communicator),
        )
        self._plan = plan
        self._added = self._native.open_stream()

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def unpaged_reason(self) -> str | None:
        """Why it generates one sequence at a time, if it does."""
        return self._native.unpaged_reason() or None

    @property
    def takes_encoder_inputs(self) -> bool:
        return self._native.takes_encoder_inputs()

    @property
    def vocabulary_size(self) -> int:
        return self._native.vocabulary_size()

    @property
    def context_length(self) -> int:
        """The most tokens, given and new, that the model and the pool allow one sequence."""
        return self._native.context_length()

    def generate(
        self,
        prompts: Iterable[Tokens],
        *,
        guide: Callable[[], Guide] | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[Progress]:
        """Gives all the new tokens of each sequence, in their order. The options are those of `stream`.

        A prompt that the model cannot run does not raise: its result has the finish "failed", and an `error`.
        """
        totals: dict[int, Progress] = {}
        stream = self.stream(prompts, guide=guide, **options)
        try:
            for progress in stream:
                total = totals.setdefault(progress.sequence, progress)
                if total is not progress:
                    total.tokens.extend(progress.tokens)
                    total.logprobs.extend(progress.logprobs)
                    totals[progress.sequence] = replace(total, finish=progress.finish, error=progress.error)
        finally:
            stream.close()  # A traceback would keep it open.
        return [totals[place] for place in sorted(totals)]

    def stream(
        self,
        prompts: Iterable[Tokens],
        *,
        guide: Callable[[], Guide] | None = None,
        **options: Unpack[RequestOptions],
    ) -> collections.abc.Generator[Progress, None, None]:
        """Yields tokens as they come. `sequence` counts through the `n` of each prompt.

        `guide` is called for each sequence, and gives a function from its last token to a mask for `allow`.
        The other options are those of `add`.
        The stream starts when it is first read. Closing or dropping it cancels what has not ended.
        """
        stream = self._native.open_stream()
        try:
            firsts = [stream.add(**_request(prompt, guide is not None, options)) for prompt in prompts]
            numbers = [first + sample for first in firsts for sample in range(options.get("n") or 1)]
            places = {number: place for place, number in enumerate(numbers)}
            guides = {number: guide() for number in numbers} if guide else {}
            for number, mask_after in guides.items():
                self.allow(number, mask_after(None))
            while places:
                stream.advance()
                for progress in _read(stream):
                    number = progress.sequence
                    if guides and not progress.finish:
                        self.allow(number, guides[number](progress.tokens[-1]))
                    yield replace(
                        progress, sequence=places.pop(number) if progress.finish else places[number]
                    )
        finally:
            stream.cancel_all()

    def add(self, prompt: Tokens, *, guided: bool = False, **options: Unpack[RequestOptions]) -> int:
        """Adds `n` sequences for `step` to report on, and gives the number of the first.

        max_new_tokens: by default 256, or as many as the model and the pool have room for.
        stop_tokens: the sequence ends with the first of these, which is its last token.
        temperature: 0, the default, always takes the likeliest token.
        top_k: draws only from this many of the likeliest tokens; 0 means all.
        top_p: of those, draws only from the fewest that hold this share of their probability.
        min_p: and only from those that are at least this share as likely as the likeliest.
        seed: the same seed gives the same tokens, whatever else is being generated. With None, the default,
            each sequence takes a fresh seed, and reports it as `Progress.seed`.
        repetition_penalty: divides the logit of each token so far, or multiplies a negative one.
        presence_penalty, frequency_penalty: lower the logit of each new token so far, once or each time.
        logit_bias: is added to the logits of these tokens.
        allowed_tokens: picks only from these.
        guided: picks each token only once `allow` has given a mask for it.
        logprobs, prompt_logprobs: report each token's log-probability, and this many of the likeliest.
        n: the sequences to make of the prompt. Sequence i takes the seed plus i.
        encoder_inputs: for an encoder-decoder, one item's inputs to the encoder, by name.
        """
        return self._added.add(**_request(prompt, guided, options))

    def allow(self, sequence: int, mask: NDArray[Any]) -> None:
        """A guided sequence may pick token t next if bit t % 32 of `mask[t // 32]` is set."""
        words = np.asarray(mask)
        if words.dtype not in (np.int32, np.uint32):
            raise Error("invalid_argument", f"the mask is {words.dtype}, but must be int32 or uint32")
        self._native.allow(operator.index(sequence), words.ravel().view(np.uint32))

    def cancel(self, sequence: int) -> None:
        """Drops a sequence from `add` and frees its blocks. `step` reports no more on it."""
        self._added.cancel(operator.index(sequence))

    def step(self) -> list[Progress]:
        """Runs the model once, and reports on the sequences from `add` that have new tokens or have ended.

        If streams have made such progress since the last call, it reports that instead.
        """
        # As two calls, so that Ctrl-C during the first leaves its tokens for the next step.
        self._added.advance()
        return _read(self._added)

    def is_idle(self) -> bool:
        """Whether every sequence has ended, and `step` has no more to report."""
        return self._native.is_idle() and self._added.is_idle()

    def statistics(self) -> GeneratorStatistics:
        return GeneratorStatistics(**self._native.statistics())


def _request(prompt: Tokens, guided: bool, options: RequestOptions) -> dict[str, object]:
    defaults = dict.fromkeys(RequestOptions.__annotations__)
    if unknown := [name for name in options if name not in defaults]:
        raise TypeError(f"there is no option {unknown[0]!r}; the options are {', '.join(defaults)}")
    request: dict[str, object] = {
        **defaults,
        **options,
        "prompt": to_tokens(prompt, "prompt"),
        "guided": guided,
    }
    for name in "stop_tokens", "allowed_tokens":
        if request[name] is not None:
            request[name] = to_tokens(request[name], name)
    for name in "max_new_tokens", "top_k", "seed", "logprobs", "prompt_logprobs", "n":
        request[name] = to_integer(request[name], name)
    inputs = options.get("encoder_inputs") or {}
    if not isinstance(inputs, Mapping):
        raise Error("invalid_argument", "encoder_inputs must be a mapping of names to arrays")
    request["encoder_inputs"] = [
        (name, *to_numbered(np.asarray(array), name)) for name, array in inputs.items()
    ]
    return request


def _read(stream: _native.Stream) -> list[Progress]:
    return [
        Progress(
            *entry[:6], [TokenLogprob(*one) for one in entry[6]], [TokenLogprob(*one) for one in entry[7]]
        )
        for entry in stream.read()
    ]
