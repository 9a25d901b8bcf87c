"""Finds a model's tokenizer and the files that go with it, in a plan, a folder or on Hugging Face's hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from tilefuse._error import Error
from tilefuse._plan import Plan


class ModelFiles:
    def __init__(self, source: Plan | str | os.PathLike[str], revision: str | None = None) -> None:
        self._revision = revision
        self._held: dict[str, bytes] | None = None
        self._folder: Path | None = None
        self._tokenizer = "tokenizer.json"
        self._missed: set[str] = set()
        if isinstance(source, Plan):
            self.name, self._held = "the plan", source.files
            return
        self.name, path = os.fspath(source), Path(source)
        if path.is_dir():
            self._folder = path
        elif path.exists():
            self._folder, self._tokenizer = path.parent, path.name
        elif not isinstance(source, str) or source.startswith(("/", ".")) or source.endswith(".json"):
            raise Error("io", f"the tokenizer {self.name!r} does not exist")

    def tokenizer(self) -> str:
        text = self.text(self._tokenizer)
        if text is None and self._held is not None:
            raise Error("invalid_argument", "the plan holds no tokenizer.json, so name a tokenizer")
        if text is None:
            where = "in" if self._folder else "to be had from the hub, or from its cache, for"
            raise Error("io", f"there is no {self._tokenizer} {where} {self.name!r}")
        return text

    def text(self, name: str) -> str | None:
        data = self._read(name) if self._held is None else self._held.get(name)
        try:
            return None if data is None else data.decode("utf-8-sig")
        except UnicodeError as error:
            raise Error("io", f"cannot read {name} of {self.name!r}: {error}") from error

    def path(self, name: str) -> Path | None:
        """In a folder, or in the hub's cache once it has been downloaded."""
        path = self._folder / name if self._folder else self._download(name)
        return path if path is not None and os.path.lexists(path) else None  # A broken link is an error.

    def settings(self, name: str) -> dict[str, Any]:
        """A file of JSON, or nothing if the model has none."""
        text = self.text(name)
        try:
            settings = {} if text is None else json.loads(text)
        except ValueError as error:
            raise Error("invalid_model", f"{name} of {self.name!r} is not JSON: {error}") from error
        if not isinstance(settings, dict):
            raise Error("invalid_model", f"{name} of {self.name!r} is not a JSON object")
        return settings

    def check_not_missed(self, name: str) -> None:
        """Fails if a file counted as absent only because the hub could not be asked."""
        if name in self._missed:
            raise self._not_cached(name)

    def _read(self, name: str) -> bytes | None:
        path = self.path(name)
        try:
            return None if path is None else path.read_bytes()
        except OSError as error:
            raise Error("io", f"cannot read {str(path)!r}: {error}") from error

    def _not_cached(self, name: str) -> Error:
        problem = f"the hub is out of reach, and its cache has no {name} for {self.name!r}"
        return Error("io", f"{problem}; load the model once online, or give its folder")

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

        try:
            return Path(hf_hub_download(self.name, name, revision=self._revision))
        except EntryNotFoundError as error:
            answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
            if not isinstance(answer, HfHubHTTPError):
                self._note_cache_miss(name)
            elif answer.response.status_code != 404:
                raise Error("io", f"cannot fetch {name} of {self.name!r}: {answer}") from error
            return None
        except (OSError, HFValidationError) as error:
            raise Error("io", f"{self.name!r} is no folder, and the hub gives no {name}: {error}") from error

    def _note_cache_miss(self, name: str) -> None:
        """The cache may remember that there is no such file, or have a list of all the model's files."""
        from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        if try_to_load_from_cache(self.name, name, revision=self._revision) is not None:
            return
        try:
            if any(file.path == name for file in get_cached_repo_tree(self.name, revision=self._revision)):
                raise self._not_cached(name)
        except CachedRepoTreeNotFoundError:
            self._missed.add(name)
