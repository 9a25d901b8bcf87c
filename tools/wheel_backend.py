"""What pip builds with: scikit-build-core, given the toolchain that ./dev would install."""

from __future__ import annotations

import os
import platform
import sys

from scikit_build_core import build
from scikit_build_core.build import build_sdist

from tools import environment

__all__ = ["build_sdist", "build_wheel"]


def wheel_tag() -> str:
    """The oldest glibc that will do is the one that the toolchain links against."""
    [sysroot] = (environment.PREFIX / "conda-meta").glob("sysroot_linux-*.json")
    glibc = sysroot.name.split("-")[2].replace(".", "_")
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    is_stable = sys.version_info >= (3, 12) and not sys.abiflags  # As nanobind decides.
    interface = "cp312-abi3" if is_stable else f"{python}-{python}{sys.abiflags}"
    return f"{interface}-manylinux_{glibc}_{platform.machine()}"


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, list[str] | str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    environment.ensure_tools()
    # Python's own path is pip's to set.
    os.environ.update(
        {name: value for name, value in environment.variables().items() if name != "PYTHONPATH"}
    )
    settings = {"wheel.tags": wheel_tag(), "cmake.define.TILEFUSE_BUNDLE_WITH": str(environment.PYTHON)}
    return build.build_wheel(wheel_directory, {**settings, **(config_settings or {})}, metadata_directory)
