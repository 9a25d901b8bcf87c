"""From tokens back to text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, pre_tokenizers


class Detokenizer:
    """Gives the text that tokens add to `context`, as soon as its characters are whole.

    tokenizers' own DecodeStream cannot be asked for what it still holds at the end.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # A token's text can depend on what precedes it, as when the first one loses its space. So the window
        # starts with the tokens of the last piece.
        self._window = list(context)
        self._shown_tokens, self._shown_length = len(context), len(tokenizer.decode(self._window))
        self.held = ""
        """The text so far of a character that is not whole."""

    def add(self, token: int) -> str:
        self._window.append(token)
        piece: str = self._tokenizer.decode(self._window)[self._shown_length :]
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            self.held = piece
            return ""
        del self._window[: self._shown_tokens]
        self._shown_tokens, self._shown_length = len(self._window), len(self._tokenizer.decode(self._window))
        self.held = ""
        return piece


class TokenBytes:
    """The bytes of single tokens, which need not be whole characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}
        # ByteLevel spells a visible byte as itself, and the others in order as the letters from 256 up.
        alphabet = sorted(map(ord, pre_tokenizers.ByteLevel.alphabet()))
        invisible = sorted(set(range(256)) - set(alphabet))
        self._letters = dict(zip(alphabet[-len(invisible) :], invisible))
        decoder = tokenizer.decoder
        self._is_byte_level = isinstance(decoder, decoders.ByteLevel) or "ByteLevel" in str(decoder)

    def __call__(self, token: int) -> bytes:
        if token in self._added:
            return str.encode(self._added[token])
        spelling: str = self._tokenizer.id_to_token(token) or ""  # A model may have more rows than tokens.
        if self._is_byte_level:
            return spelling.translate(self._letters).encode("latin-1", "replace")
        if match := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(match[1])
        # After another token, it keeps its leading space.
        decoder = self._tokenizer.decoder
        return str.encode(decoder.decode(["a", spelling])[1:] if decoder else f" {spelling}")
