"""Installs conda-forge packages without conda. Usage: rattler_install.py PREFIX SPEC..."""

from __future__ import annotations

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix: str, specs: list[str]) -> None:
    platform = os.environ.get("CONDA_SUBDIR")  # As for conda, it names another kind of machine.
    platforms = [platform, "noarch"] if platform else None
    records = await solve(
        ["conda-forge"], specs, platforms=platforms, virtual_packages=VirtualPackage.detect()
    )
    print(f"Installing {len(records)} packages", flush=True)
    await install(records, prefix, execute_link_scripts=False)


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1], sys.argv[2:]))
    # Rattler's threads can outlive the interpreter and crash its shutdown.
    os._exit(0)
