"""Arrays in a GPU's memory, which a session takes and gives through DLPack."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._arrays import dlpack_code, dtype_of_dlpack, export_dlpack, from_tensor
from tilefuse._error import Error
from tilefuse._values import Interface, Value

_DLPACK_CUDA = 2
_TYPE_NUMBERS = {name: number for number, name, _ in _native.element_types}


class GpuArray:
    """A session's output in the GPU's memory. `torch.from_dlpack` and its like take it without a copy."""

    def __init__(
        self, gpu: _native.GpuMemory, tensor: _native.Tensor, dtype: np.dtype[Any], code: int
    ) -> None:
        self._gpu, self._tensor, self._code = gpu, tensor, code
        self.shape = tuple(tensor.shape())
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"GpuArray(shape={self.shape}, dtype={self.dtype})"

    def numpy(self) -> NDArray[Any]:
        """A copy in the host's memory."""
        return from_tensor(self._gpu.download(self._tensor), self.dtype, 8 * self.dtype.itemsize)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._gpu.ordinal()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """The run has finished, so no stream has to wait for it."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a GpuArray is only shared where it lies; numpy() copies it to the host")
        return self._gpu.share(self._tensor, self._code).__dlpack__(max_version=max_version)


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA


class GpuInterface:
    """Those of a model's values that can lie in a GPU's memory: tensors of the types that DLPack has."""

    def __init__(self, interface: Interface, pools: Collection[str]) -> None:
        self._gpu = _native.GpuMemory()
        self._inputs = [value for value in interface.inputs if value.is_plain]
        self._outputs = [
            (value, dlpack_code(value.dtype) if value.is_plain else None) for value in interface.outputs
        ]
        self._pools = pools

    def borrow_inputs(self, feed: Mapping[str, Any]) -> dict[str, _native.Tensor]:
        """Those that lie on the GPU, once their library has finished writing them."""
        tensors = {
            value.name: self._borrow(feed[value.name], value)
            for value in self._inputs
            if is_on_gpu(feed.get(value.name))
        }
        if tensors:
            self._gpu.synchronize()
        return tensors

    def run(self, session: _native.Session, arrays: list[NDArray[Any] | _native.Tensor]) -> list[GpuArray]:
        types = []
        for value, code in self._outputs:
            if code is None:
                problem = (
                    f'output {value.name!r} is no tensor of a type that DLPack has; pass outputs_on="cpu"'
                )
                raise Error("unsupported", problem)
            types.append((value.dtype, code))
        tensors = session.run_to_gpu(arrays, self._gpu)
        return [GpuArray(self._gpu, tensor, *own) for tensor, own in zip(tensors, types)]

    def _borrow(self, given: Any, value: Value) -> _native.Tensor:
        name, is_written = value.name, value.name in self._pools
        if (ordinal := given.__dlpack_device__()[1]) != self._gpu.ordinal():
            problem = f"input {name!r} is on GPU {ordinal}, but the session runs on GPU {self._gpu.ordinal()}"
            raise Error("invalid_argument", problem)
        capsule = export_dlpack(given, name, stream=self._gpu.stream())
        borrowed = self._gpu.borrow(capsule, _TYPE_NUMBERS[value.dtype.name], is_written)
        if borrowed is None:
            problem = (
                f"input {name!r} is on a GPU, so it must be dense{' and writable' if is_written else ''}"
            )
            raise Error("invalid_argument", problem)
        code, bits, tensor = borrowed
        dtype = dtype_of_dlpack(code, bits)
        if tensor is None or dtype is None or dtype != value.dtype:
            found = "of an unknown type" if dtype is None else dtype
            raise Error("invalid_argument", f"input {name!r} is {found}, but the model takes {value.dtype}")
        return tensor
