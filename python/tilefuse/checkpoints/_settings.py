"""Reads a checkpoint's JSON files so that no setting goes unnoticed."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tilefuse._error import Error

# Up to here, float32 holds each position exactly.
LARGEST_SIZE = 2**24


def unsupported(problem: str) -> Error:
    return Error("unsupported", f"the checkpoint is not supported: {problem}")


def invalid(problem: str) -> Error:
    return Error("invalid_model", f"the checkpoint is invalid: {problem}")


def parse_json(name: str, text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"its {name} is not JSON: {error}") from error


def is_positive(value: object) -> bool:
    """And well within the range of float32."""
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 1e-30 < value < 1e30


class Settings:
    """Notes what is read, so what is left at the end is what the reader does not implement.

    A null counts as a value that is not set. It does not get a default from `add_defaults`: as in
    transformers, it may mean no window, or as many heads of keys as of queries.
    """

    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, dict):
            raise invalid(f"its {name} is not a JSON object")
        self._name = name
        self._values: dict[str, Any] = dict(values)
        self._unread = dict.fromkeys(values)

    @classmethod
    def load(cls, path: Path) -> Settings:
        try:
            return cls(path.name, parse_json(path.name, path.read_bytes()))
        except OSError as error:
            raise Error("io", f"cannot read {str(path)!r}: {error.strerror}") from error

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def add_defaults(self, **defaults: object) -> None:
        self._values = {**defaults, **self._values}

    def override(self, key: str, value: object) -> None:
        """Does nothing if `value` is None."""
        if value is not None:
            self._values[key] = value

    def take(self, key: str, default: object = None) -> Any:
        self._unread.pop(key, None)
        return self._values[key] if key in self else default

    def section(self, key: str) -> Settings:
        return Settings(key, self.take(key, {}))

    def sections(self, key: str) -> list[Settings]:
        """The objects inside the object `key`."""
        outer = self.section(key)
        return [outer.section(name) for name in outer._values]

    def choice(self, key: str, supported: Sequence[Any]) -> Any:
        """The first of `supported` is the default."""
        value = self.take(key, supported[0])
        if value not in supported:
            *others, last = map(repr, supported)
            wanted = f"{', '.join(others)} or {last}" if others else last
            raise unsupported(f"{key} in its {self._name} is {reprlib.repr(value)}, but must be {wanted}")
        return value

    def require(self, **values: object) -> None:
        """For settings of which just one value is implemented."""
        for key, value in values.items():
            self.choice(key, [value])

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, [default, not default]))

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST_SIZE) -> int:
        value = self.take(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(key, f"an integer from {least} to {most}")
        return value

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if key in self else None

    def number(self, key: str, default: float = math.nan) -> float:
        value = self.take(key, default)
        if not is_positive(value):
            raise self.refusal(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def integers(self, key: str, default: Iterable[int] = ()) -> list[int]:
        values = self.take(key, list(default))
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise self.refusal(key, "a list of integers")
        return values

    def ignore(self, *patterns: str) -> None:
        """For settings that leave the logits as they are. The patterns are the shell's."""
        for key in [key for key in self._unread if any(fnmatchcase(key, pattern) for pattern in patterns)]:
            del self._unread[key]

    def refuse_unread(self) -> None:
        if unread := [repr(key) for key in self._unread if key in self]:
            problem = f"its {self._name} sets {', '.join(unread)}"
            raise unsupported(f"{problem}, which may change the answer and is not implemented")

    def refusal(self, key: str, wanted: str) -> Error:
        value = reprlib.repr(self._values[key]) if key in self else "not set"
        return invalid(f"{key} in its {self._name} is {value}, but must be {wanted}")
