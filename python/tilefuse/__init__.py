"""An ahead-of-time compiler and runtime for ONNX models. `tilefuse.text` adds text in and text out."""

from tilefuse import _native
from tilefuse._compile import compile
from tilefuse._error import Error
from tilefuse._generator import Generator, GeneratorStatistics, Progress
from tilefuse._inference_session import InferenceSession, NodeArg
from tilefuse._plan import Plan, TensorInfo
from tilefuse._plugins import install_prefix, load_plugin, ort_plugin_path
from tilefuse._session import Session

__all__ = [
    "Error",
    "Generator",
    "GeneratorStatistics",
    "InferenceSession",
    "NodeArg",
    "Plan",
    "Progress",
    "Session",
    "TensorInfo",
    "compile",
    "install_prefix",
    "load_plugin",
    "ort_plugin_path",
]
__version__: str = _native.version

# Tracebacks and pickles then hold the public names, and not those of private files.
for _name in __all__:
    globals()[_name].__module__ = __name__
