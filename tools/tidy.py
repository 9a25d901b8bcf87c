"""Runs clang-tidy on the files that have changed since they last passed it."""

from __future__ import annotations

import hashlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from tools.environment import BUILD, CORES, PREFIX, ROOT, announce, variables

RELEASE = BUILD / "release"
# An empty file for each fingerprint that has passed.
PASSED = BUILD / "cache" / "clang-tidy"
INCLUDE_PATH = [ROOT, ROOT / "include", RELEASE / "generated"]


@lru_cache(maxsize=None)
def included_by(file: Path) -> list[Path]:
    """The project's own headers, whatever conditions stand around them."""
    names = re.findall(r'^\s*#\s*include "(.+)"', file.read_text(), re.MULTILINE)
    return [folder / name for name in names for folder in INCLUDE_PATH if (folder / name).is_file()]


def fingerprint(source: Path, command: str) -> str:
    """Of all that a verdict depends on. The environment's packages stand for the tool and the libraries."""
    files, pending = set(), [source]
    while pending:
        file = pending.pop()
        if file not in files:
            files.add(file)
            pending += included_by(file)
    settings = [folder / ".clang-tidy" for folder in source.parents if (folder / ".clang-tidy").is_file()]
    packages = sorted(package.name for package in (PREFIX / "conda-meta").glob("*.json"))
    contents = [(str(file), file.read_text()) for file in [*settings, *sorted(files), Path(__file__)]]
    return hashlib.sha256(repr([command, packages, contents]).encode()).hexdigest()


def passes(source: Path, mark: Path) -> bool:
    # The environment's GCC searches this folder by itself, so CMake does not list it.
    libraries = f"-extra-arg=-isystem{PREFIX / 'include'}"
    words = [str(PREFIX / "bin" / "clang-tidy"), "-quiet", libraries, "-p", str(RELEASE), str(source)]
    result = subprocess.run(words, env=variables(), capture_output=True, text=True, check=False)
    if result.returncode == 0:
        mark.touch()
    else:
        print(result.stdout, result.stderr, sep="", flush=True)
    return result.returncode == 0


def tidy(names: list[str]) -> int:
    """Checks those of the files that the release build compiles, and gives the number that fail."""
    PASSED.mkdir(parents=True, exist_ok=True)
    entries = json.loads((RELEASE / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    sources = [ROOT / name for name in names if name.endswith(".cc") and ROOT / name in commands]
    marks = {source: PASSED / fingerprint(source, commands[source]) for source in sources}
    stale = {source: mark for source, mark in marks.items() if not mark.exists()}
    announce(f"clang-tidy, on the {len(stale)} of {len(sources)} files that have changed")
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(passes, stale, stale.values())).count(False)
