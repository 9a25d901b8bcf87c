"""Writes replies as the choices of OpenAI's API."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tokenizers import Tokenizer

from tilefuse._generator import TokenLogprob
from tilefuse.text._decoding import Detokenizer, TokenBytes
from tilefuse.text._replies import Reply

Json = dict[str, Any]
# JSON has no infinity, and OpenAI's API gives this for a token that is very unlikely.
_LEAST_LOGPROB = -9999.0


class ChoiceWriter(ABC):
    """Writes one choice, either whole or piece by piece."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, token_bytes: TokenBytes, has_logprobs: bool) -> None:
        self._bytes, self._has_logprobs = token_bytes, has_logprobs
        self._is_first = True

    def write(self, index: int, reply: Reply, is_chunk: bool) -> Json:
        choice = {"index": index, **self._fields(reply, is_chunk), "finish_reason": reply.finish}
        if reply.finish and reply.seed is not None:
            choice["seed"] = reply.seed
        self._is_first = False
        return choice

    @abstractmethod
    def _fields(self, reply: Reply, is_chunk: bool) -> Json: ...

    def _spelling(self, token: int) -> str:
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeError:  # As U+FFFD, different tokens would look the same.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _fields(self, reply: Reply, is_chunk: bool) -> Json:
        message: Json = {"role": "assistant"} if self._is_first else {}
        if reply or self._is_first:
            message["content"] = None if reply.tool_calls and not reply else reply
        if not is_chunk:
            message["refusal"] = None
        for index, call in enumerate(reply.tool_calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            fields = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append({"index": index, **fields} if is_chunk else fields)
        content = [
            {
                **self._entry(one.token, one.logprob),
                "top_logprobs": [self._entry(*other) for other in one.top],
            }
            for one in reply.logprobs
        ]
        logprobs = {"content": content, "refusal": None} if self._has_logprobs else None
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._bytes(token))
        return {"token": self._spelling(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


class CompletionWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self,
        token_bytes: TokenBytes,
        has_logprobs: bool,
        tokenizer: Tokenizer,
        given: str | Sequence[int],
        tokens: Sequence[int],
        echoes: bool,
    ) -> None:
        """`given` is the prompt as the request has it."""
        super().__init__(token_bytes, has_logprobs)
        self._echoed = tokens if echoes else []
        if not (echoes or has_logprobs):
            return
        self._prompt = given if isinstance(given, str) else tokenizer.decode(given, skip_special_tokens=False)
        # Offsets count from the start of the prompt, whether or not it is echoed.
        self._detokenizer = Detokenizer(tokenizer, [] if echoes else tokens)
        self._offset = 0 if echoes else len(self._prompt)

    def _fields(self, reply: Reply, is_chunk: bool) -> Json:
        text = self._prompt + reply if self._is_first and self._echoed else reply
        if not self._has_logprobs:
            return {"text": text, "logprobs": None}
        entries = [*reply.prompt_logprobs, *reply.logprobs]
        # Nothing predicts a prompt's first token.
        first = self._echoed[:1] if self._is_first else []
        tokens, unknown = [*first, *(entry.token for entry in entries)], [None] * len(first)
        logprobs = {
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": [*unknown, *(max(entry.logprob, _LEAST_LOGPROB) for entry in entries)],
            "top_logprobs": [*unknown, *map(self._alternatives, entries)],
            "text_offset": [self._advance(token) for token in tokens],
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float]:
        """The token that was chosen is always among them."""
        pairs = [*entry.top, (entry.token, entry.logprob)]
        return {self._spelling(token): max(logprob, _LEAST_LOGPROB) for token, logprob in pairs}

    def _advance(self, token: int) -> int:
        offset, text = self._offset, self._detokenizer.add(token)
        if not text and self._prompt.startswith(self._spelling(token), offset):
            text = self._spelling(token)  # A special token, which the prompt spells out.
        self._offset += len(text)
        return offset
