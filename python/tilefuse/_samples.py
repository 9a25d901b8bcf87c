"""From what a user has, to samples for calibration."""

from __future__ import annotations

import itertools
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Union

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilefuse._error import Error

Source = Union[str, "os.PathLike[str]"]
Calibration = Union[Source, Mapping[str, ArrayLike], Iterable[Union[Mapping[str, ArrayLike], ArrayLike, str]]]
Sample = dict[str, NDArray[Any]]

# Far more than calibration uses. An endless loader ends here.
_MOST_ITEMS = 2048
# The compiler takes it for the model's one input, or for its tokens.
_UNNAMED = "arr_0"


def samples_of(calibration: Calibration, model: object, tokenizer: Source | None) -> list[Sample]:
    """A path names a .txt or .npz file, or a folder of the latter. A `str` among the items is a text."""
    items: list[Any]
    if isinstance(calibration, (str, os.PathLike)):
        items = _read(Path(calibration))
    elif isinstance(calibration, (Mapping, np.ndarray)) or not isinstance(calibration, Iterable):
        items = [calibration]
    else:
        items = list(itertools.islice(calibration, _MOST_ITEMS))
    texts = [item for item in items if isinstance(item, str)]
    others = [item for item in items if not isinstance(item, str)]
    tokens = tokenized(texts, tokenizer or _folder_with_tokenizer(model)) if texts else []
    samples = [_arrays_of(item) for item in [*others, *tokens]]
    if not samples:
        raise Error("invalid_argument", "the calibration inputs are empty")
    return samples


def _arrays_of(item: Any) -> Sample:
    named = item.items() if isinstance(item, Mapping) else [(_UNNAMED, item)]
    try:
        return {str(name): np.asarray(value) for name, value in named}
    except (TypeError, ValueError) as error:
        raise Error("invalid_argument", f"a calibration input is no array: {error}") from error


def _read(path: Path) -> list[Any]:
    try:
        if path.is_dir():
            return [_read_npz(file) for file in sorted(path.glob("[!.]*.[nN][pP][zZ]"))]
        if path.suffix.lower() == ".txt":
            return re.split(r"\n\s*\n", path.read_text(encoding="utf-8-sig"))
        return [_read_npz(path)]
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise Error("io", f"cannot read the calibration inputs {str(path)!r}: {error}") from error


def _read_npz(path: Path) -> Sample:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        return dict(archive)


def _folder_with_tokenizer(model: object) -> Path:
    """The model's own, or the one above it, as on the hub."""
    for folder in list(Path(model).absolute().parents)[:2] if isinstance(model, (str, os.PathLike)) else ():
        if (folder / "tokenizer.json").exists():
            return folder
    raise Error("invalid_argument", "text needs a tokenizer, and there is no tokenizer.json beside the model")


def tokenized(texts: list[str], source: Source) -> list[list[int]]:
    from tilefuse.text._files import ModelFiles
    from tilefuse.text._tokenizer import frame, load_tokenizer, read_settings, tokenize

    files = ModelFiles(source)
    settings = read_settings(files)
    tokenizer = load_tokenizer(files, settings)
    before, after = frame(tokenizer, settings)
    return [[*before, *tokenize(tokenizer, text).ids, *after] for text in texts if text.strip()]
