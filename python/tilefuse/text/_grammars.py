"""JSON schemas and grammars, as masks of tokens from llguidance."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tilefuse._error import Error
from tilefuse.text._grammar_probe import SECONDS, is_tractable

# From the last token, or None at first, to the mask for the next.
Guide = Callable[[int | None], NDArray[np.uint32]]


def json_rule(schema: Mapping[str, Any], is_strict: bool = True) -> str:
    """The body of a rule in Lark. Unless it is strict, keywords that cannot be enforced are passed over."""
    if not isinstance(schema, Mapping):
        raise Error("invalid_argument", f"a JSON schema must be a dict, but is a {type(schema).__name__}")
    # Where spaces are free, a model can write them for ever.
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    options = {**layout, "lenient": not is_strict, "coerce_one_of": not is_strict}
    try:
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error("invalid_argument", f"the schema is not JSON: {error}") from error


class Grammars:
    """Compiles grammars for one vocabulary. Making it takes about a second."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int, stop_tokens: Sequence[int]) -> None:
        try:
            import llguidance
        except ModuleNotFoundError as error:
            problem = "schemas, grammars and tools need the package llguidance"
            raise Error("unsupported", f"{problem}: pip install 'tilefuse[serve]'") from error
        if not stop_tokens:
            raise Error("unsupported", "the model has no stop token, with which to end what a grammar allows")
        size = max(vocabulary_size, tokenizer.get_vocab_size())
        try:
            self._tokenizer = llguidance.LLTokenizer(
                tokenizer.to_str(), size, list(dict.fromkeys(stop_tokens))
            )
        except ValueError as error:
            raise Error("unsupported", f"grammars do not work with this tokenizer: {error}") from error
        self._words = -(-vocabulary_size // 32)
        self._added = tuple(added.content for added in tokenizer.get_added_tokens_decoder().values())
        self._special = {
            added.content: token
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if self._tokenizer.is_special_token(token)
            and token < vocabulary_size
            and token not in stop_tokens
        }

    def token_rule(self, text: str) -> str | None:
        """In Lark, the special token that has this text."""
        return f"<[{self._special[text]}]>" if text in self._special else None

    def special_tokens_rule(self, but: str) -> str | None:
        tokens = [str(token) for text, token in self._special.items() if text != but]
        return f"<[{','.join(tokens)}]>" if tokens else None

    def compile(self, source: str, prefill: str) -> Callable[[], Guide]:
        """`source` is in Lark or GBNF, and covers `prefill` too. The result makes a guide for each sample."""
        import llguidance

        if not is_tractable(source, self._added, self._tokenizer.vocab_size):
            problem = f"it nests too deeply, or takes over {SECONDS} s to compile"
            raise Error("invalid_argument", f"the schema or grammar is too complex: {problem}")
        try:
            grammar = llguidance.grammar_from("grammar", source)
        except ValueError as error:
            raise Error("invalid_argument", f"the grammar is malformed: {error}") from error
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        _check(matcher, "the schema or grammar cannot be used")
        matcher.consume_tokens(self._tokenizer.tokenize_str(prefill))
        _check(matcher, "the prefilled reply does not fit the schema or grammar")
        self._next_mask(matcher, None)  # Some faults show only in a mask.
        return lambda: partial(self._next_mask, matcher.deep_copy())

    def _next_mask(self, matcher: Any, token: int | None) -> NDArray[np.uint32]:
        if token is not None:
            matcher.consume_token(token)
        mask = matcher.compute_bitmask()
        _check(matcher, "the schema or grammar cannot be followed")
        return np.frombuffer(mask, np.uint32)[: self._words]


def _check(matcher: Any, problem: str) -> None:
    if matcher.is_error():
        raise Error("invalid_argument", f"{problem}: {matcher.get_error().strip().splitlines()[0][:500]}")
