"""One wheel for every Python from 3.10.

nanobind's stable ABI starts at 3.12, so the wheel holds three builds of the small extension, of which Python
picks its own by the file's name. They share the libraries, which are nearly all of its size.
"""

from __future__ import annotations

import tempfile
import zipfile
from pathlib import Path

from tools import environment
from tools.environment import PYTHON, ROOT, run

OTHER_PYTHONS = ("3.10", "3.12")


def _build_for(python: Path, folder: Path) -> Path:
    run(python, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", folder, ROOT, progress=True)
    [wheel] = folder.iterdir()
    return wheel


def make_wheel(folder: Path) -> Path:
    folder.mkdir()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(
            PYTHON,
            "-m",
            "wheel",
            "unpack",
            _build_for(PYTHON, scratch / "own"),
            "-d",
            scratch / "all",
            progress=True,
        )
        [unpacked] = (scratch / "all").iterdir()
        for version in OTHER_PYTHONS:
            with zipfile.ZipFile(_build_for(environment.ensure_python(version), scratch / version)) as other:
                other.extractall(
                    unpacked, [file for file in other.namelist() if Path(file).match("_native.*.so")]
                )
        run(PYTHON, "-m", "wheel", "pack", unpacked, "-d", folder, progress=True)
    run(
        PYTHON,
        "-m",
        "wheel",
        "tags",
        "--remove",
        "--python-tag=cp310",
        "--abi-tag=abi3",
        *folder.iterdir(),
        progress=True,
    )
    [wheel] = folder.iterdir()
    return wheel
