from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer


def decode_pieces(tokenizer: Tokenizer, tokens: Iterable[int], context: Sequence[int]) -> Iterator[str]:
    """Yields the text that the tokens add to `context`, as soon as its characters are whole.

    tokenizers' own DecodeStream cannot be asked for what it still holds at the end.
    """
    # A token's text can depend on what precedes it, as when the first one loses its space. So the window
    # starts with the tokens of the last piece.
    window = list(context)
    shown_tokens, shown_length = len(window), len(tokenizer.decode(window))
    piece = ""
    for token in tokens:
        window.append(token)
        piece = tokenizer.decode(window)[shown_length:]
        if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            del window[:shown_tokens]
            shown_tokens, shown_length, piece = len(window), len(tokenizer.decode(window)), ""
    if piece:
        yield piece
