"""Finds a model's files by name, in a folder or on Hugging Face's hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tilefuse._error import Error

# What a plan takes along, so that it needs nothing else to chat.
TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json", "config.json"),
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(onnx\w*|plan|ort|pb|gguf|safetensors|bin|pth?|json|np[yz])$", re.IGNORECASE)


def is_hub_name(model: object) -> bool:
    """Whether it is OWNER/NAME, and cannot be meant as a path."""
    return (
        isinstance(model, str)
        and _HUB_NAME.fullmatch(model) is not None
        and not _FILE_SUFFIX.search(model)
        and not os.path.lexists(model.partition("/")[0])
    )


def is_checkpoint(model: object) -> bool:
    """Whether a model is given as a folder or a name on the hub, and not as ONNX or a plan."""
    # Unlike Path's, this function takes "" for no folder, and does not raise for a name that is too long.
    return is_hub_name(model) or (isinstance(model, (str, os.PathLike)) and os.path.isdir(model))  # noqa: PTH112


class Repository:
    """Asks for files one by one, since a mirror of the hub may serve them and not list them."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self.is_local = Path(source).is_dir()
        self.is_offline = False  # If so, a file may count as absent only because the hub's cache lacks it.
        self._revision = revision
        self._folder = Path(source) if self.is_local else None
        if self.is_local and revision is not None:
            raise Error(
                "invalid_argument", f"a revision is for a name on the hub, not the folder {self.name!r}"
            )

    @property
    def folder(self) -> Path:
        """On the hub, the snapshot of the files that have been found. Its name is the commit."""
        return self._folder or self.require("config.json").parent

    def find(self, name: str) -> Path | None:
        if not self.is_local:
            return self._download(name)
        return self.folder / name if os.path.lexists(self.folder / name) else None

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        if self.is_local:
            raise Error("io", f"the folder {self.name!r} has no {name}")
        where = "is out of reach, and its cache has" if self.is_offline else "has"
        which = "it" if self._revision is None else f"its revision {self._revision!r}"
        raise Error("io", f"{self.name!r} is no file or folder, and the hub {where} no {name} for {which}")

    def fetch_text_files(self) -> list[str]:
        """Gives the names of those that exist."""
        return [name for name in TEXT_FILES if self.find(name)]

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

        # Once a file has been found, all others come from its commit, even if the branch moves on.
        revision = self._folder.name if self._folder else self._revision
        if self._folder and not isinstance(
            try_to_load_from_cache(self.name, name, revision=revision), str | None
        ):
            return None  # The cache remembers that this commit has no such file.
        try:
            path = Path(hf_hub_download(self.name, name, revision=revision, local_files_only=self.is_offline))
        except EntryNotFoundError as error:
            answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
            if not isinstance(answer, HfHubHTTPError):
                self.is_offline = True
            elif answer.response.status_code != 404:
                raise Error("io", f"cannot fetch {name} of {self.name!r}: {answer}") from error
            return None
        except Exception as error:  # The client's transports have no common type of error.
            raise Error("io", f"cannot fetch {name} of {self.name!r} from the hub: {error}") from error
        self._folder = path.parent
        return path


def tokenizer_folder(source: str | os.PathLike[str]) -> Path | None:
    """From a folder, a tokenizer.json in one, or a name on the hub. A plan takes no file of another name."""
    path = Path(source)
    if path.is_file() and path.name != "tokenizer.json":
        return None
    if path.exists():
        return path if path.is_dir() else path.parent
    if not isinstance(source, str) or source.startswith(("/", ".")) or source.endswith(".json"):
        raise Error("io", f"the tokenizer {os.fspath(source)!r} does not exist")
    repository = Repository(source)
    repository.require("tokenizer.json")
    repository.fetch_text_files()
    return repository.folder
