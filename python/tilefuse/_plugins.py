from __future__ import annotations

import os
from pathlib import Path

from tilefuse import _native


def load_plugin(library: str | os.PathLike[str]) -> None:
    """Registers the custom operators of a shared library, for the rest of the process."""
    _native.load_plugin(Path(library))


def install_prefix() -> str:
    """The folder of bin, include and lib. Build plugins for this package with it as CMAKE_PREFIX_PATH."""
    return str(Path(__file__).parent)


def ort_plugin_path() -> str:
    """The library to give ONNX Runtime's `register_execution_provider_library`."""
    return str(Path(install_prefix(), "lib", "libtilefuse_ort.so"))
