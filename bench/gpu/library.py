"""tilefuse through its C functions, which suit whichever Python has PyTorch."""

from __future__ import annotations

import ctypes
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

Array = NDArray[Any]
Choice = dict[str, Any]  # A line of TILEFUSE_CUDA_LOG.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.c_void_p),
        ("data", ctypes.c_void_p),
    )


class _Logprob(ctypes.Structure):
    _fields_ = (
        ("token", ctypes.c_int64),
        ("logprob", ctypes.c_double),
        ("top_tokens", ctypes.c_void_p),
        ("top_logprobs", ctypes.c_void_p),
        ("top_count", ctypes.c_size_t),
    )


class _Progress(ctypes.Structure):
    _fields_ = (
        ("sequence", ctypes.c_int64),
        ("tokens", ctypes.c_void_p),
        ("token_count", ctypes.c_size_t),
        ("finish", ctypes.c_int),
        ("has_seed", ctypes.c_int),
        ("seed", ctypes.c_uint64),
        ("error", ctypes.c_char_p),
        ("cached_tokens", ctypes.c_int64),
        ("logprobs", ctypes.c_void_p),
        ("logprob_count", ctypes.c_size_t),
        ("prompt_logprobs", ctypes.POINTER(_Logprob)),
        ("prompt_logprob_count", ctypes.c_size_t),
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


def _listed(options: Mapping[str, object]) -> object:
    words = [str(word).encode() for pair in options.items() for word in pair]
    return (ctypes.c_char_p * (len(words) + 2))(*words)


@contextmanager
def trying(words: str) -> Iterator[list[Choice]]:
    """For the plans and sessions that are made within it. Afterwards the list holds their runs' choices."""
    choices: list[Choice] = []
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ.update(TILEFUSE_CUDA_TRY=words, TILEFUSE_CUDA_LOG=log.name)
        try:
            yield choices
        finally:
            del os.environ["TILEFUSE_CUDA_TRY"], os.environ["TILEFUSE_CUDA_LOG"]
        choices += map(json.loads, dict.fromkeys(log))


class Library:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._library = ctypes.CDLL(str(folder / "libtilefuse_compiler.so"))
        self._library.tilefuse_last_error.restype = ctypes.c_char_p

    def function(self, name: str) -> Any:
        return getattr(self._library, f"tilefuse_{name}")

    def call(self, name: str, *arguments: object) -> None:
        if self.function(name)(*arguments) != 0:
            raise RuntimeError(self._library.tilefuse_last_error().decode())


class _Object:
    def __init__(self, library: Library, kind: str, maker: str, *arguments: object) -> None:
        self.library, self.handle, self._free = library, ctypes.c_void_p(), library.function(f"{kind}_free")
        library.call(maker, *arguments, ctypes.byref(self.handle))

    def __del__(self) -> None:
        self._free(self.handle)


class Plan(_Object):
    def __init__(self, library: Library, model: bytes, **options: object) -> None:
        super().__init__(
            library, "plan", "compile_bytes", model, ctypes.c_size_t(len(model)), _listed(options)
        )


class Session(_Object):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.library, "session", "session_create", plan.handle, None)

    def runner(self, given: Array, result: Array) -> Callable[[], Array]:
        """For a model of one input and one output."""
        arguments = (*_described([given]), *_described([result]))

        def run(_kept: Array = given) -> Array:
            self.library.call("session_run_into", self.handle, *arguments)
            return result

        return run


class Generator(_Object):
    """Of one sequence."""

    def __init__(self, plan: Plan, prompt: Array, prompt_chunk: int, **request: object) -> None:
        options = _listed({"max_sequences": 1, "prompt_chunk": prompt_chunk})
        super().__init__(plan.library, "generator", "generator_create", plan.handle, options)
        tokens = (ctypes.c_int64 * prompt.size)(*prompt.flat)
        size, number = ctypes.c_size_t(prompt.size), ctypes.byref(ctypes.c_int64())
        self.library.call("generator_add", self.handle, tokens, size, _listed(request), number)

    def next_token(self) -> Array:
        """Steps until it has one. Gives the prompt's log-probabilities, if they come with it."""
        news, count, is_idle = ctypes.POINTER(ctypes.POINTER(_Progress))(), ctypes.c_size_t(), ctypes.c_int()
        while not count:
            self.library.call("generator_is_idle", self.handle, ctypes.byref(is_idle))
            if is_idle:
                raise RuntimeError("the sequence has ended")
            self.library.call("generator_step", self.handle, ctypes.byref(news), ctypes.byref(count))
        progress = news[0].contents
        if not progress.token_count:
            raise RuntimeError(f"the sequence has failed: {progress.error or 'its logits are not valid'}")
        return np.array([progress.prompt_logprobs[i].logprob for i in range(progress.prompt_logprob_count)])
