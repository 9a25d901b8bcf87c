"""The turns of a chat, kept short enough for the model's context."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import Any

from tilefuse._error import Error
from tilefuse._terminal import note
from tilefuse.text import Reply, TextGenerator

# Earlier turns make way for a reply of this many tokens, or of a quarter of the context if that is less.
_ROOM_FOR_REPLY = 512


class Conversation:
    """Each turn gives the model all the earlier ones, which the generator finds in its cache."""

    def __init__(self, model: TextGenerator, context_length: int, system: str | None) -> None:
        self._model, self._context_length = model, context_length
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._has_template = system is not None or model.encode("a") != model.encode("a", raw=True)
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()

    def reply(self, text: str, max_new_tokens: int | None, **options: Any) -> Generator[Reply, None, None]:
        """A reply that is stopped early stays in the conversation as far as it came."""
        prompt, room = self._fit(text, max_new_tokens)
        limit, said = room if max_new_tokens is None else max_new_tokens, ""
        if self._turns:
            limit = min(limit, room)
        try:
            with closing(self._model.stream(prompt, max_new_tokens=limit, **options)) as stream:
                for piece in stream:
                    said += piece
                    yield piece
        finally:
            if said and self._has_template:
                self._turns += [{"role": "user", "content": text}, {"role": "assistant", "content": said}]

    def _fit(self, text: str, max_new_tokens: int | None) -> tuple[Any, int]:
        """The prompt, without the oldest turns if need be, and how many tokens are left after it."""
        wanted = max(1, min(max_new_tokens or _ROOM_FOR_REPLY, self._context_length // 4))
        for start in range(0, len(self._turns) + 1, 2):
            messages = [*self._system, *self._turns[start:], {"role": "user", "content": text}]
            prompt = messages if self._has_template else text
            length = len(self._model.encode(prompt))
            if self._context_length - length >= wanted:
                break
        if length >= self._context_length:
            problem = f"the prompt has {length} tokens, and the model's context holds {self._context_length}"
            raise Error("invalid_argument", f"{problem}, with the reply")
        if start:
            turns = "turn is" if start == 2 else f"{start // 2} turns are"
            note(f"The context of {self._context_length} tokens is full, so the oldest {turns} forgotten")
            del self._turns[:start]
        return prompt, self._context_length - length
