from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilefuse._drop_in.values import OrtValue, as_dtype, content_of, copy_into
from tilefuse._error import Error

if TYPE_CHECKING:
    from tilefuse._drop_in.session import InferenceSession


def _array_at(
    name: str, device_type: str, element_type: DTypeLike | int, shape: Sequence[int], address: int
) -> NDArray[Any]:
    if device_type != "cpu":
        problem = f"{name!r} is bound to memory on {device_type!r}, but tilefuse takes only the host's"
        raise Error("unsupported", problem)
    dtype = as_dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise Error("invalid_argument", f"{name!r} is bound to a null pointer")
    return np.ndarray(tuple(shape), dtype, (ctypes.c_byte * size).from_address(address) if size else None)


class IOBinding:
    """The inputs and outputs for `run_with_iobinding`. Bound memory is read and written in each run."""

    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, NDArray[Any] | None] = {}  # None for an output that each run allocates.
        self._kept: dict[str, OrtValue] = {}  # The owners of those buffers.
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _array_at(name, device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise Error(
                "invalid_argument", f"the buffer of output {name!r} needs an element_type and a shape"
            )
        else:
            self._buffers[name] = _array_at(name, device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        # By its address, since ONNX Runtime's own OrtValue may give a copy as its array.
        content = content_of(ortvalue)
        shares = isinstance(ortvalue, OrtValue)
        self._buffers[name] = (
            content
            if shares
            else _array_at(name, ortvalue.device_name(), content.dtype, content.shape, ortvalue.data_ptr())
        )
        self._kept[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() if isinstance(result, np.ndarray) else result for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._kept.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """The host's memory needs no waiting for."""

    def synchronize_outputs(self) -> None:
        """A run has ended when it returns."""

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._buffers:
            raise Error("invalid_argument", "no output is bound")
        # The results are copied only after the run, so an output's buffer may be an input's too.
        results = run(list(self._buffers), self._inputs)
        self._results = []
        for (name, buffer), result in zip(self._buffers.items(), results):
            if buffer is not None:
                copy_into(buffer, result, f"output {name!r}")
            self._results.append(result if buffer is None else buffer)
