"""Makes an installed tilefuse self-contained: python tools/bundle.py PREFIX, in the project's environment.

Its libraries' dependencies are copied to lib/bundled under names of their own, so that they can share a
process with any other copy of Protocol Buffers, TBB or the C++ runtime.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

ENVIRONMENT = Path(sys.prefix)
# A process must have only one unwinder, and MPI must be that of the launcher.
FROM_THE_HOST = ("libgcc_s.", "libmpi.")


def patchelf(*words: str | Path) -> str:
    return subprocess.check_output([ENVIRONMENT / "bin" / "patchelf", *words], text=True)


def private_name(library: str) -> str:
    return library.replace(".so", "-tilefuse.so", 1)


def weaken_unique_symbols(path: Path) -> None:
    """The loader merges such symbols across the whole process, which would entangle two C++ runtimes."""
    unique, weak, info_offset = 10, 2, 4
    content = bytearray(path.read_bytes())
    with path.open("rb") as file:
        table = ELFFile(file).get_section_by_name(".dynsym").header
    for info in range(table.sh_offset + info_offset, table.sh_offset + table.sh_size, table.sh_entsize):
        if content[info] >> 4 == unique:
            content[info] = weak << 4 | content[info] & 0xF
    path.write_bytes(content)


def write_notices(libraries: set[str], folder: Path) -> None:
    lines = []
    for record in sorted((ENVIRONMENT / "conda-meta").glob("*.json")):
        package = json.loads(record.read_text())
        if any(f"lib/{library}" in package["files"] for library in libraries):
            lines.append(f"{package['name']} {package['version']}: {package['license']}\n")
            licenses = Path(package["extracted_package_dir"], "info", "licenses")
            if licenses.exists():
                shutil.copytree(licenses, folder / package["name"])
    (folder / "NOTICE").write_text("The libraries here are conda-forge's builds of:\n\n" + "".join(lines))


def bundle(prefix: Path) -> None:
    folder = prefix / "lib" / "bundled"
    folder.mkdir()
    pending = [*prefix.glob("bin/*"), *prefix.rglob("*.so")]
    bundled: set[str] = set()
    while pending:
        binary = pending.pop()
        weaken_unique_symbols(binary)
        changes = ["--set-soname", binary.name] if binary.parent == folder else []
        for library in patchelf("--print-needed", binary).split():
            source = ENVIRONMENT / "lib" / library
            if library.startswith(FROM_THE_HOST) or not source.exists():
                continue
            changes += ["--replace-needed", library, private_name(library)]
            if library not in bundled:
                bundled.add(library)
                pending.append(Path(shutil.copy(source, folder / private_name(library))))
        subprocess.run([next(ENVIRONMENT.glob("bin/*-strip")), "--strip-unneeded", binary], check=True)
        paths = (f"$ORIGIN/{os.path.relpath(path, binary.parent)}" for path in (folder.parent, folder))
        patchelf("--set-rpath", ":".join(paths), binary)
        if changes:
            patchelf(*changes, binary)
    write_notices(bundled, folder)


if __name__ == "__main__":
    bundle(Path(sys.argv[1]))
