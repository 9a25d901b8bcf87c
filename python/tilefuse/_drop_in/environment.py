"""ONNX Runtime's functions on the process as a whole, and the choice among its providers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tilefuse import _native
from tilefuse._error import Error

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

default_seed: int | None = None


@functools.cache
def _has_gpu() -> bool:
    return _native.is_target_usable("cuda")


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if _has_gpu() else [CPU]


def get_device() -> str:
    return "GPU" if _has_gpu() else "CPU"


def get_version_string() -> str:
    return _native.version


def set_seed(seed: int) -> None:
    """For the random operators of each later InferenceSession that is given no seed."""
    global default_seed
    default_seed = seed


def set_default_logger_severity(level: int) -> None:
    """tilefuse has no log."""


def set_default_logger_verbosity(level: int) -> None:
    """tilefuse has no log."""


def disable_telemetry_events() -> None:
    """tilefuse has no telemetry."""


def preload_dlls(*_: object, **__: object) -> None:
    """tilefuse loads NVIDIA's libraries when it needs them."""


def choose_provider(
    providers: Providers | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[str, dict[str, Any]]:
    """The first of them that is here, with its options. As in ONNX Runtime, the CPU always comes last."""
    for position, entry in enumerate(providers or ()):
        own = options[position] if options and position < len(options) else {}
        name, settings = (entry, own) if isinstance(entry, str) else entry
        if name == CPU or (name == CUDA and _has_gpu()):
            return name, dict(settings)
        warnings.warn(f"{name} is not available, and is passed over", stacklevel=3)
    return CPU, {}


def compile_options(provider: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    if provider == CPU:
        return {"target": "cpu", "tf32": False}
    if int(settings.get("device_id", 0)) != 0:
        raise Error("unsupported", "tilefuse runs on the first GPU; choose another with CUDA_VISIBLE_DEVICES")
    if int(settings.get("user_compute_stream") or 0) != 0:
        raise Error(
            "unsupported",
            "tilefuse takes no user_compute_stream, since a run's tensors are in the host's memory",
        )
    return {"target": "cuda", "tf32": str(settings.get("use_tf32")).lower() in ("1", "true")}
