"""Keeps the models' files from run to run, since they take minutes to write."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from tools.environment import BUILD, announce

STORE = BUILD / "cache" / "decoders"


def digest(*files: Path | ModuleType) -> str:
    paths = (file if isinstance(file, Path) else Path(str(file.__file__)) for file in files)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def kept(folder: Path, recipe: str, write: Callable[[Path], object]) -> Path:
    """Fills the folder, unless it was last filled by the same recipe."""
    # The stamp is written last, so an interrupted write starts again.
    stamp = folder / "stamp"
    if not (stamp.exists() and stamp.read_text() == recipe):
        announce(f"Writing {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write(folder)
        stamp.write_text(recipe)
    return folder
