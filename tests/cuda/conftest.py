import shlex
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_command(request):
    """With the module that nvcc has built, which compiles plans anywhere."""
    return Path(shutil.which(request.config.getoption("--tilefuse"))).resolve()


@pytest.fixture(scope="session")
def library(real_command):
    """A program that preloads this has the emulator for its GPU."""
    return real_command.parents[1] / "emulated" / "libtilefuse_runtime.so"


@pytest.fixture(scope="session")
def command(real_command, library, tmp_path_factory):
    """The command with the emulator for its GPU."""
    script = tmp_path_factory.mktemp("emulator") / "tilefuse"
    script.write_text(
        f'#!/bin/sh\nLD_PRELOAD={shlex.quote(str(library))} exec {shlex.quote(str(real_command))} "$@"\n'
    )
    script.chmod(0o755)
    return str(script)
