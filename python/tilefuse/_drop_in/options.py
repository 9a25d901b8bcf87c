"""ONNX Runtime's options. Those that only tune its own machinery are taken and have no effect."""

from __future__ import annotations

import contextlib
import enum
import warnings
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tilefuse._drop_in.values import content_of
from tilefuse._error import Error


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _refuse(what: str, instead: str) -> NoReturn:
    raise Error("unsupported", f"tilefuse does not take {what}; {instead}")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration entry {key!r}")  # The class that ONNX Runtime raises.
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _dims: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """The axis stays free, so every run that ONNX Runtime would take gives the same answer."""

    def add_initializer(self, name: str, value: Any) -> None:
        """The value replaces the model's own."""
        self._initializers[name] = value

    def add_external_initializers(self, names: list[str], values: list[Any]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(self, *_: object) -> NoReturn:
        _refuse("files in memory", "use add_external_initializers")

    def register_custom_ops_library(self, path: str) -> NoReturn:
        _refuse(
            "ONNX Runtime's libraries of operators", "use tilefuse.load_plugin, or tilefuse as a plugin there"
        )


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        _refuse("adapters", "feed an adapter's weights as inputs")


def compile_options(options: Any) -> dict[str, Any]:
    """As keywords of `tilefuse.compile`. The options may be ONNX Runtime's own."""
    for name in ("optimized_model_filepath", "enable_profiling"):
        if getattr(options, name, None):
            warnings.warn(f"tilefuse writes no file for {name}", stacklevel=3)
    with contextlib.suppress(AttributeError, RuntimeError):
        return {
            "data_folder": options.get_session_config_entry(
                "session.model_external_initializers_file_folder_path"
            )
        }
    return {}


def replacements(options: object) -> dict[str, Any]:
    """The sizes and the initializers that `options` sets, as keywords of JitRunner.of."""
    if not isinstance(options, SessionOptions):
        return {}
    initializers = {name: content_of(value) for name, value in options._initializers.items()}
    return {"optional_dims": options._dims, "initializers": initializers}
