"""Finds a model's tokenizer and the files that go with it, in a folder or on Hugging Face's hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from tilefuse._error import Error


class ModelFiles:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Path(source)
        self.name = os.fspath(source)
        self._folder: Path | None = None
        self._tokenizer = "tokenizer.json"
        if path.is_dir():
            self._folder = path
        elif path.exists():
            self._folder, self._tokenizer = path.parent, path.name
        elif not isinstance(source, str) or source.startswith(("/", ".")) or source.endswith(".json"):
            raise Error("io", f"the tokenizer {self.name!r} does not exist")

    def tokenizer(self) -> str:
        text = self.text(self._tokenizer)
        if text is None:
            where = "in" if self._folder else "to be had from the hub, or from its cache, for"
            raise Error("io", f"there is no {self._tokenizer} {where} {self.name!r}")
        return text

    def text(self, name: str) -> str | None:
        path = self._folder / name if self._folder else _download(self.name, name)
        if path is None or not path.exists():
            return None
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise Error("io", f"cannot read {str(path)!r}: {error}") from error

    def settings(self, name: str) -> dict[str, Any]:
        """A file of JSON, or nothing if the model has none."""
        try:
            settings = json.loads(self.text(name) or "{}")
        except ValueError as error:
            raise Error("invalid_model", f"{name} of {self.name!r} is not JSON: {error}") from error
        if not isinstance(settings, dict):
            raise Error("invalid_model", f"{name} of {self.name!r} is not a JSON object")
        return settings


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    try:
        return Path(hf_hub_download(repository, name))
    except EntryNotFoundError as error:
        # Offline, the cache is all there is. But a server's failure must not pass for a lack of a template.
        cause = error.__cause__
        if not isinstance(cause, HfHubHTTPError) or cause.response.status_code == 404:
            return None
        raise Error("io", f"cannot fetch {name} of {repository!r}: {cause}") from error
    except (OSError, HFValidationError) as error:
        raise Error("io", f"{repository!r} is no folder, and the hub gives no {name}: {error}") from error
