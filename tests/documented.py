"""Runs the fenced examples of the documentation. An indented block is a synopsis or a diagram."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.command.launchers import MPI_VARIABLES

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "models" / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
# Its examples need `./dev package`, so they are among the long tests.
PACKAGES = ROOT / "docs" / "installing.md"
# The tests are in the environment already, and must not start themselves.
DEV = f"""#!/bin/sh
case "$1" in
  exec) shift; exec "$@" ;;
  test | package) ;;
  *) exec "{ROOT}/dev" "$@" ;;
esac
"""


def examples_of(page):
    """A page's Python blocks are one program, which runs after its shell blocks."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert {language for language, _ in blocks} <= {"sh", "python"}, page
    return {
        language: "".join(code for kind, code in blocks if kind == language) for language in ("sh", "python")
    }


def imitate_checkout(folder):
    for name in ("examples", "models"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "build").mkdir()
    for name in ("dist", "release"):
        (folder / "build" / name).symlink_to(ROOT / "build" / name)
    (folder / "dev").write_text(DEV)
    (folder / "dev").chmod(0o755)
    return folder


def run_examples(page, folder, environment=os.environ):
    """Gives what they print."""
    examples, printed = examples_of(page), ""
    environment = {**environment, **MPI_VARIABLES, "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    for words in ["bash", "-euc", examples["sh"]], [sys.executable, "-c", examples["python"]]:
        result = subprocess.run(
            words, cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        printed += result.stdout
    return printed
