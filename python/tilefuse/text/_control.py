"""The tokens that give a conversation its structure, which only the chat template may write."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from tilefuse._error import Error
from tilefuse.text._template import Conversation
from tilefuse.text._tokenizer import tokenize

# Quotes and backslashes are left out, since JSON and Python's repr treat them specially.
_PUNCTUATION = re.compile(r"""[^\w\s"'\\]""")
# A template may build a token around one of these, as in `'<|' + message.role + '|>'`.
_ROLE = re.compile("system|developer|user|assistant|tool|observation", re.IGNORECASE)


class ControlTokens:
    """The special tokens, and the other added tokens that are `declared` or that the template spells.

    The remaining added tokens, such as words, runs of spaces or HTML's tags, are ordinary vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer, declared: Collection[int | None], template_text: str) -> None:
        # A template may write only one of a pair such as <think> and </think>, and the model the other.
        tags = template_text.replace("/", "")

        def is_spelled(text: str) -> bool:
            tag = text.replace("/", "")
            return bool(_PUNCTUATION.search(tag)) and all(part in tags for part in _ROLE.split(tag))

        def is_only_spelling(text: str) -> bool:
            return text.isspace() or (len(text) == 1 and tokenizer.model.token_to_id(text) is not None)

        self._tokenizer = tokenizer
        self._texts: dict[int, str] = {
            token: added.content
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if (added.special or token in declared or is_spelled(added.content))
            and not is_only_spelling(added.content)
        }
        self._secret = secrets.token_hex(16)
        self.markup = {one for text in self._texts.values() for one in _PUNCTUATION.findall(text) or text[0]}
        """Characters without which no control token can be spelled."""

    def encode(self, conversation: Conversation) -> list[int]:
        """The tokenizer's own tokens for the text, unless a message spells a control token."""
        text, masked, mask = conversation
        encoding = tokenize(self._tokenizer, text)
        masked_encoding = encoding if masked == text else tokenize(self._tokenizer, masked)
        # A token's span may take in the spaces around it. Without its text there, a normalizer has made it.
        written = [
            (token, position)
            for token, span in zip(masked_encoding.ids, masked_encoding.offsets)
            if token in self._texts and (position := masked.find(self._texts[token], *span)) >= 0
        ]
        if [token for token in encoding.ids if token in self._texts] == [token for token, _ in written]:
            return list(encoding.ids)
        if mask.remove(masked) != text:
            problem = "a message holds a control token, and this chat template would not keep that as text"
            raise Error("invalid_argument", problem)
        pieces, end = [], 0
        for token, position in written:
            pieces += [text[end:position], self._alias(token)]
            end = position + len(self._texts[token])
        return list(tokenize(self._aliased_tokenizer, "".join(pieces) + text[end:]).ids)

    def _alias(self, token: int) -> str:
        return f"<{self._secret}{token}>"

    @cached_property
    def _aliased_tokenizer(self) -> Tokenizer:
        """It knows each control token only by a name that no message can guess.

        Tokenizing the pieces between control tokens separately would change their prefix spaces.
        """
        aliases = {text: self._alias(token) for token, text in self._texts.items()}
        saved = json.loads(self._tokenizer.to_str())
        for added in saved["added_tokens"]:
            added["content"] = aliases.get(added["content"], added["content"])
        _rename_in_vocabulary(saved["model"], aliases)
        return Tokenizer.from_str(json.dumps(saved))


def _rename_in_vocabulary(model: dict[str, Any], names: dict[str, str]) -> None:
    """A model that has a control token in its own vocabulary can arrive at it from plain text too."""
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(text, text): token for text, token in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(text, text), score) for text, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = len(model.get("continuing_subword_prefix") or "")
        model["merges"] = [
            (a, b) for a, b in model["merges"] if names.keys().isdisjoint((a, b, a + b[prefix:]))
        ]
