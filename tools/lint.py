"""Formatters, linters, the type checker, and the rule on which folder may include which."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from tools.environment import ROOT, announce, run
from tools.tidy import tidy

# Besides itself, support/ and the public headers that hold only vocabulary. See docs/architecture.md.
MAY_INCLUDE = {
    "support/": [],
    "include/": ["tilefuse/"],
    "ir/": [],
    "frontend/": ["ir/"],
    "passes/": ["ir/"],
    "runtime/": ["ir/"],
    "generation/": ["ir/", "runtime/", "tilefuse/generator.h"],
    "backend/cpu/": ["ir/", "runtime/"],
    "backend/cuda/": ["ir/", "runtime/"],
    "backend/mpi/": ["runtime/transport.h"],
    "backend/schedule/": ["ir/", "runtime/"],
    "calibration/": ["ir/", "passes/", "runtime/", "generation/", "backend/schedule/"],
    "api/": [
        "tilefuse/",
        "ir/",
        "frontend/",
        "passes/",
        "calibration/",
        "runtime/",
        "generation/",
        "backend/",
    ],
    "cli/": ["tilefuse/"],
    "ort/": ["tilefuse/"],
    "python/": ["tilefuse/"],
}
VOCABULARY = [
    "support/",
    "tilefuse/decoder_info.h",
    "tilefuse/error.h",
    "tilefuse/element_type.h",
    "tilefuse/model_info.h",
    "tilefuse/quantization.h",
]


class LintError(Exception):
    pass


def cpp_files() -> list[str]:
    listing = [
        "git",
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
        "*.h",
        "*.c",
        "*.cc",
        "*.cu",
    ]
    names = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def forbidden_includes(name: str, source: str) -> list[str]:
    folder = next((folder for folder in MAY_INCLUDE if name.startswith(folder)), None)
    if folder is None:
        return []
    allowed = (*MAY_INCLUDE[folder], *([] if folder == "include/" else [folder, *VOCABULARY]))
    own = [path for path in re.findall(r'#include "(.+)"', source) if not path.startswith(allowed)]
    return own + ([] if folder in ("frontend/", "ort/") else re.findall(r"#include <(onnx/.+)>", source))


def check_layers(names: list[str]) -> None:
    faults = [
        f"{name} may not include {path}"
        for name in names
        for path in forbidden_includes(name, Path(ROOT, name).read_text())
    ]
    if faults:
        raise LintError("\n".join(faults))


def lint(fix: bool) -> None:
    names = cpp_files()
    if fix:
        run("clang-format", "-i", *names)
        run("ruff", "check", "--fix-only", "--quiet")
        run("ruff", "format", "--quiet")
    announce("clang-format, layers, ruff and mypy")
    run("clang-format", "--dry-run", "--Werror", *names)
    check_layers(names)
    run("ruff", "format", "--check")
    run("ruff", "check")
    run("mypy")
    if failures := tidy(names):
        raise LintError(f"clang-tidy complains of {failures} files")
