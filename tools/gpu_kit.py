"""Fills a folder with all that checks tilefuse on a GPU: python -m tools.gpu_kit FOLDER, after the build."""

from __future__ import annotations

import shutil
import sys
import tarfile
from pathlib import Path

from tools import onnx_suite
from tools.bundle import bundle
from tools.environment import BUILD, ROOT

MOST_BYTES = 54_000_000  # With the sources, it stays within 64 MiB.
MOST_TEST_BYTES = 100_000
BUILT = [
    "bin/tilefuse",
    "bin/tilefuse_gpu_tests",
    "lib/libcublaslt_peer.so",
    *(f"lib/libtilefuse_{name}.so" for name in ["compiler", "cuda", "mpi", "runtime"]),
]
EXPORTS = ROOT / "tests" / "command" / "exports"


def is_tested(export: Path) -> bool:
    """Whether the tests' sources name it, or the folder that it has to itself."""
    name = f'"{export.relative_to(EXPORTS).parts[0]}'
    return any(name in source.read_text() for source in (ROOT / "tests" / "cuda").glob("*.cc"))


COPIED = {
    "run": ROOT / "tools" / "gpu_kit.sh",
    **{f"exports/{file.relative_to(EXPORTS)}": file for file in EXPORTS.rglob("*.onnx") if is_tested(file)},
    **{f"bench/gpu/{file.name}": file for file in (ROOT / "bench" / "gpu").glob("*.py")},
    **{name: BUILD / "release" / name for name in BUILT},
}


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))


def add_onnx_tests(archive: Path) -> None:
    """Those that pass on the CPU, but for a few large ones."""
    verdicts = onnx_suite.check(str(BUILD / "release" / "bin" / "tilefuse"))
    with tarfile.open(archive, "w:gz", format=tarfile.GNU_FORMAT) as tar:
        for test, verdict in verdicts.items():
            if verdict.outcome == "PASS" and bytes_in(onnx_suite.DATA / test) < MOST_TEST_BYTES:
                tar.add(onnx_suite.DATA / test, test)


def main() -> None:
    folder = Path(sys.argv[1])
    shutil.rmtree(folder, ignore_errors=True)
    for name, source in COPIED.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)
    bundle(folder)
    add_onnx_tests(folder / "onnx-tests.tar.gz")
    size = bytes_in(folder)
    if size > MOST_BYTES:
        sys.exit(f"The kit has grown to {size} bytes")
    print(f"Wrote {folder}, of {size / 1e6:.0f} MB. Copy it to a machine with a GPU, and start its `run`.")


if __name__ == "__main__":
    main()
