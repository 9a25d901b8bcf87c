"""Installs what the `arm` preset needs to build for 64-bit Arm on another machine, all under build/."""

from __future__ import annotations

import tempfile
from pathlib import Path

from tools.environment import BUILD, PREFIX, ROOT, create_conda_environment, keep_current, run

RECIPES = ROOT / "cmake" / "arm"
TOOLS, LIBRARIES, DEBIAN = BUILD / "arm-tools", BUILD / "arm-libraries", BUILD / "arm-debian"
SYSROOT = TOOLS / "aarch64-conda-linux-gnu" / "sysroot"
# What is the same for every processor comes from the host's environment, and so has its versions.
PORTABLE = (
    *("include/CLI", "share/cmake/CLI11"),
    *("include/eigen3", "share/eigen3"),
    *("include/nlohmann", "share/cmake/nlohmann_json"),
    "include/hwy",
)
# The compiler brings its own.
RUNTIME_PACKAGES = "libc6", "libc6-dev", "libgcc-s1", "libstdc++6"


def ensure_toolchain() -> None:
    keep_current(TOOLS, RECIPES / "tools.yml", create_conda_environment)
    keep_current(LIBRARIES, RECIPES / "libraries.yml", _install_libraries)
    keep_current(DEBIAN, RECIPES / "debian.txt", _unpack_debian_packages)


def _install_libraries(folder: Path, recipe: Path) -> None:
    create_conda_environment(folder, recipe, platform="linux-aarch64")
    [onnx] = PREFIX.glob("lib/python3.??/site-packages/onnx")
    for link, target in {"src/onnx": onnx, **{name: PREFIX / name for name in PORTABLE}}.items():
        (folder / link).parent.mkdir(parents=True, exist_ok=True)
        (folder / link).symlink_to(target)


def _unpack_debian_packages(folder: Path, recipe: Path) -> None:
    """With their dependencies. apt gets lists of its own, so this needs no root."""
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        state.chmod(0o755)  # apt downloads as a user of its own.
        for part in ("lists", "archives"):
            (state / part / "partial").mkdir(parents=True)
        stanza = "Package: {}\nStatus: install ok installed\nArchitecture: arm64\nVersion: 99:99\n\n"
        (state / "status").write_text("".join(map(stanza.format, RUNTIME_PACKAGES)))
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "Debug::NoLocking": "true",
            "Dir::Cache": state,
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
        }
        apt = ["apt-get", "--quiet=2", *(f"--option={key}={value}" for key, value in settings.items())]
        run(*apt, "update", progress=True)
        packages = recipe.read_text().split()
        run(*apt, "install", "--download-only", "--no-install-recommends", *packages, progress=True)
        for archive in (state / "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", archive, folder)
