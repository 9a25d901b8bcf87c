"""An ahead-of-time compiler and runtime for ONNX models. `tilefuse.text` adds text in and text out."""

from tilefuse import _native
from tilefuse._compile import compile
from tilefuse._error import Error
from tilefuse._generator import Generator, GeneratorStatistics, Progress
from tilefuse._plan import Plan, TensorInfo
from tilefuse._session import Session

__all__ = [
    "Error",
    "Generator",
    "GeneratorStatistics",
    "Plan",
    "Progress",
    "Session",
    "TensorInfo",
    "compile",
]
__version__: str = _native.version

# Tracebacks and pickles then hold the public names, and not those of private files.
for _name in __all__:
    globals()[_name].__module__ = __name__
