"""Reads a checkpoint's JSON files so that no setting goes unnoticed."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any


class UnsupportedCheckpointError(Exception):
    pass


class Settings:
    """Reading a setting takes it out, so what is left at the end is what the reader does not implement."""

    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, dict):
            raise UnsupportedCheckpointError(f"its {name} is not a JSON object")
        self._name = name
        self._unread: dict[str, Any] = dict(values)

    @classmethod
    def load(cls, path: Path) -> Settings:
        try:
            return cls(path.name, json.loads(path.read_bytes()))
        except ValueError as error:
            raise UnsupportedCheckpointError(f"its {path.name} is not JSON: {error}") from error

    def add_defaults(self, defaults: dict[str, Any]) -> None:
        self._unread = {**defaults, **self._unread}

    def take(self, key: str, default: object = None) -> Any:
        """The value, or `default` if it is null or absent."""
        value = self._unread.pop(key, None)
        return default if value is None else value

    def choice(self, key: str, supported: list[Any]) -> Any:
        """The first of `supported` is the default."""
        value = self.take(key, supported[0])
        if value not in supported:
            raise self._refusal(key, value, " or ".join(map(repr, supported)))
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.take(key, default)
        if type(value) is not int or value <= 0:
            raise self._refusal(key, value, "a positive integer")
        return value

    def optional_size(self, key: str) -> int | None:
        return None if self._unread.get(key) is None else self.size(key)

    def number(self, key: str, default: float) -> float:
        value = self.take(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._refusal(key, value, "a positive number")
        return float(value)

    def refuse_unread(self, harmless: Iterable[str] = ()) -> None:
        """`harmless` has shell patterns for the keys that may be left."""
        unread = [
            key
            for key, value in self._unread.items()
            if value is not None and not any(fnmatchcase(key, pattern) for pattern in harmless)
        ]
        if unread:
            problem = f"its {self._name} sets {', '.join(unread)}"
            raise UnsupportedCheckpointError(f"{problem}, which may change the answer and is not implemented")

    def _refusal(self, key: str, value: object, wanted: str) -> UnsupportedCheckpointError:
        return UnsupportedCheckpointError(f"{key} in its {self._name} is {value!r}, but must be {wanted}")
