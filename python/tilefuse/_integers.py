"""Integers from the caller. The extension's own conversion would take True for 1, and NumPy's 1.9 too."""

from __future__ import annotations

import contextlib
import operator
import reprlib
from collections.abc import Sequence
from typing import Any

from tilefuse._error import Error


def to_integer(value: object, name: str) -> int | None:
    """For an option, where None stands for its default."""
    try:
        return None if value is None else _exact(value)
    except TypeError:
        raise _refusal(name, value, "an integer") from None


def to_tokens(tokens: object, name: str) -> list[int]:
    items = _unwrap(tokens)
    if isinstance(items, Sequence) and not isinstance(items, (str, bytes, bytearray)):
        with contextlib.suppress(TypeError):
            return [item if type(item) is int else _exact(item) for item in items]
    raise _refusal(name, tokens, "a list of token numbers")


def _unwrap(value: Any) -> Any:
    """The arrays and scalars of NumPy, PyTorch and the like become Python's, which keeps their kind."""
    return value.tolist() if hasattr(value, "tolist") else value


def _exact(value: object) -> int:
    number = _unwrap(value)
    if isinstance(number, bool):
        raise TypeError
    return operator.index(number)


def _refusal(name: str, value: object, expected: str) -> Error:
    return Error("invalid_argument", f"{name} is {reprlib.repr(value)}, but must be {expected}")
