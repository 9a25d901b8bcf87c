"""Turns the progress of a sequence into the pieces of its reply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from tokenizers import Tokenizer

from tilefuse._error import Error
from tilefuse.text._decoding import Detokenizer
from tilefuse.text._markers import MarkerSearch
from tilefuse.text._tools import Calling, CallReader, ToolCall

if TYPE_CHECKING:
    from tilefuse._generator import Progress, TokenLogprob


class Reply(str):
    """A reply, or a piece of one. A piece's lists hold only what is new since the piece before."""

    sample: int = 0
    """Which of the `n` replies it is."""
    seed: int | None = None
    """Give it as `seed` to sample the same reply again. None if nothing was drawn, as at temperature 0."""
    finish: Literal["stop", "length", "tool_calls"] | None = None
    """None in every piece but the last."""
    tool_calls: Sequence[ToolCall] = ()
    tokens: Sequence[int] = ()
    """As they were generated, with any stop token."""
    logprobs: Sequence[TokenLogprob] = ()
    """If they were asked for, one for each token but a stop token."""
    prompt_logprobs: Sequence[TokenLogprob] = ()
    cached_tokens: int = 0
    """How many of the prompt's tokens were found in the cache."""


def joined(pieces: Sequence[Reply]) -> Reply:
    reply = Reply("".join(pieces))
    vars(reply).update(vars(pieces[-1]))
    reply.tokens = [token for piece in pieces for token in piece.tokens]
    reply.logprobs = [entry for piece in pieces for entry in piece.logprobs]
    reply.prompt_logprobs = pieces[0].prompt_logprobs
    return reply


class ReplyReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        stop: Sequence[str],
        calling: Calling | None,
        sample: int,
    ) -> None:
        self._sample = sample
        self._detokenizer = Detokenizer(tokenizer, context)
        self._stop = MarkerSearch(stop)
        self._calls = CallReader(calling) if calling else None
        # Decoding leaves special tokens out, but one of them may open the calls.
        opening = calling.format.opening if calling else None
        self._opening = {tokenizer.token_to_id(opening): opening} if opening else {}
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._prompt_logprobs: list[TokenLogprob] = []
        self._cached_tokens = 0

    def read(self, progress: Progress) -> Reply | None:
        """The next piece, if there is one. A stop string ends the reply while its sequence still runs."""
        _raise_failure(progress)
        self._prompt_logprobs += progress.prompt_logprobs or ()
        self._cached_tokens = max(self._cached_tokens, progress.cached_tokens)
        visible = progress.tokens[:-1] if progress.finish == "stop" else progress.tokens
        text, count = "", 0
        while count < len(visible) and not self._stop.is_found:
            text += self._stop.add(self._decode(visible[count]))
            count += 1
        self._tokens += visible[:count] if self._stop.is_found else progress.tokens
        self._logprobs += (progress.logprobs or [])[:count]
        if progress.finish and not self._stop.is_found:
            text += self._stop.add(self._detokenizer.held)
            text += "" if self._stop.is_found else self._stop.held
        has_ended, calls = bool(progress.finish or self._stop.is_found), list[ToolCall]()
        if self._calls:
            text = self._calls.add(text)
            if has_ended:
                rest, calls = self._calls.finish()
                text += rest
        if not (text or has_ended):
            return None
        piece = self._take_piece(text, progress.seed)
        piece.tool_calls = calls
        if has_ended:
            is_cut = progress.finish == "length" and not self._stop.is_found
            piece.finish = "length" if is_cut else "tool_calls" if calls else "stop"
        return piece

    def _decode(self, token: int) -> str:
        piece = self._detokenizer.add(token)
        return piece or self._opening.get(token, "")

    def _take_piece(self, text: str, seed: int | None) -> Reply:
        piece = Reply(text)
        piece.sample, piece.seed, piece.cached_tokens = self._sample, seed, self._cached_tokens
        piece.tokens, self._tokens = self._tokens, []
        piece.logprobs, self._logprobs = self._logprobs, []
        piece.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, []
        return piece


def _raise_failure(progress: Progress) -> None:
    if progress.finish == "failed":
        raise Error("invalid_argument", f"the model fails on this prompt: {progress.error}")
    if progress.finish == "invalid_logits":
        problem = "the model's logits are not finite; if its cache is float16, compile it with float32"
        raise Error("invalid_model", problem)
