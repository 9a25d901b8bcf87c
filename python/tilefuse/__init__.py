"""An ahead-of-time compiler and runtime for ONNX models. `tilefuse.text` adds text in and text out."""

from tilefuse import _native
from tilefuse._communicator import Communicator
from tilefuse._compare import compare
from tilefuse._compile import compile
from tilefuse._drop_in.binding import IOBinding
from tilefuse._drop_in.environment import (
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from tilefuse._drop_in.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilefuse._drop_in.session import InferenceSession
from tilefuse._drop_in.values import ModelMetadata, NodeArg, OrtValue
from tilefuse._error import Error
from tilefuse._generator import Generator, GeneratorStatistics, Progress, TokenLogprob
from tilefuse._gpu_arrays import GpuArray
from tilefuse._plan import Divergence, Plan, TensorInfo
from tilefuse._plugins import install_prefix, load_plugin, ort_plugin_path
from tilefuse._session import Session

__all__ = [
    "Communicator",
    "Divergence",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Generator",
    "GeneratorStatistics",
    "GpuArray",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "Plan",
    "Progress",
    "RunOptions",
    "Session",
    "SessionOptions",
    "TensorInfo",
    "TokenLogprob",
    "compare",
    "compile",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install_prefix",
    "load_plugin",
    "ort_plugin_path",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
__version__: str = _native.version

# Tracebacks and pickles then hold the public names, and not those of private files.
for _name in __all__:
    globals()[_name].__module__ = __name__
