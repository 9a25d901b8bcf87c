"""tilefuse through its C functions, which suit whichever Python has PyTorch."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from onnx import helper

Array = NDArray[Any]


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.c_void_p),
        ("data", ctypes.c_void_p),
    )


def _described(arrays: Sequence[Array]) -> tuple[object, ctypes.c_size_t]:
    tensors = [
        _Tensor(
            helper.np_dtype_to_tensor_dtype(array.dtype),
            array.ndim,
            ctypes.cast(array.ctypes.shape, ctypes.c_void_p),
            array.ctypes.data,
        )
        for array in arrays
    ]
    return (_Tensor * len(tensors))(*tensors), ctypes.c_size_t(len(tensors))


class Session:
    def __init__(self, libraries: Path, model: bytes, **options: str) -> None:
        self._library = ctypes.CDLL(str(libraries / "libtilefuse_compiler.so"))
        self._library.tilefuse_last_error.restype = ctypes.c_char_p
        self._handle, plan = ctypes.c_void_p(), ctypes.c_void_p()
        words = [word.encode() for pair in options.items() for word in pair]
        listed = (ctypes.c_char_p * (len(words) + 2))(*words)
        self._call("compile_bytes", model, ctypes.c_size_t(len(model)), listed, ctypes.byref(plan))
        self._call("session_create", plan, None, ctypes.byref(self._handle))
        self._library.tilefuse_plan_free(plan)

    def __del__(self) -> None:
        self._library.tilefuse_session_free(self._handle)

    def _call(self, function: str, *arguments: object) -> None:
        if getattr(self._library, f"tilefuse_{function}")(*arguments) != 0:
            raise RuntimeError(self._library.tilefuse_last_error().decode())

    def runner(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[], Sequence[Array]]:
        arguments = (*_described(inputs), *_described(outputs))

        def run(_kept: Sequence[Array] = inputs) -> Sequence[Array]:
            self._call("session_run_into", self._handle, *arguments)
            return outputs

        return run
