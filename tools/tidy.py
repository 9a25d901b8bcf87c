"""Runs clang-tidy on the files that have changed since they last passed it."""

from __future__ import annotations

import hashlib
import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tools.environment import BUILD, CORES, PREFIX, ROOT, announce, run, variables

RELEASE = BUILD / "release"
# An empty file for each fingerprint that has passed.
PASSED = BUILD / "cache" / "clang-tidy"
INCLUDE_PATH = [ROOT, ROOT / "include", RELEASE / "generated"]
ONLY_FOR_GCC = ("-fpch-preprocess", "-Winvalid-pch")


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


class Command(NamedTuple):
    """One of the release build's, as Clang can take it."""

    options: list[str]
    header_set: str | None  # The file that GCC has precompiled for it.

    @classmethod
    def parse(cls, line: str) -> Command:
        words = shlex.split(line)
        options = [word for word in words[1 : words.index("-o")] if word not in ONLY_FOR_GCC]
        header_set = None
        if "-include" in options:
            position = options.index("-include")
            _, header_set = options.pop(position), options.pop(position)
        # The environment's GCC searches this folder by itself, so CMake does not list it.
        return cls([*options, f"-isystem{PREFIX / 'include'}"], header_set)


def precompile(command: Command) -> None:
    """Clang cannot read GCC's precompiled headers, so it gets its own."""
    output = f"{command.header_set}.clang"
    run(
        "clang++-22",
        *command.options,
        "-w",
        "-fpch-instantiate-templates",
        "-o",
        output,
        f"{command.header_set}",
    )


def passes(source: Path, command: Command, mark: Path) -> bool:
    headers = ["-include-pch", f"{command.header_set}.clang"] if command.header_set else []
    words = [str(PREFIX / "bin" / "clang-tidy"), "-quiet", str(source), "--", *command.options, *headers]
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
    commands = {Path(entry["file"]): Command.parse(entry["command"]) for entry in entries}
    sources = [ROOT / name for name in names if name.endswith(".cc") and ROOT / name in commands]
    marks = {source: PASSED / fingerprint(source, repr(commands[source])) for source in sources}
    stale = [source for source in sources if not marks[source].exists()]
    announce(f"clang-tidy, on the {len(stale)} of {len(sources)} files that have changed")
    header_sets = {commands[source].header_set for source in stale} - {None}
    with ThreadPoolExecutor(CORES) as pool:
        # CMake compiles each set through a source file beside it.
        list(pool.map(precompile, (commands[Path(f"{header_set}.cxx")] for header_set in header_sets)))
        return list(pool.map(lambda one: passes(one, commands[one], marks[one]), stale)).count(False)
