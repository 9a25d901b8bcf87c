"""How ONNX Runtime describes and holds values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilefuse._arrays import dtype_numbered, to_numbered
from tilefuse._error import Error
from tilefuse._values import Value

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def type_name(dtype: np.dtype[Any]) -> str:
    name = dtype.name.replace("_", "").replace("e2m1fn", "e2m1").replace("e8m0fnu", "e8m0")
    return f"tensor({_TYPE_NAMES.get(name, name)})"


def as_dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    """From a NumPy type, or from ONNX's number for one."""
    return dtype_numbered(element_type) if isinstance(element_type, int) else np.dtype(element_type)


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)


def describe(value: Value) -> NodeArg:
    text = "tensor(string)" if value.is_text else type_name(value.dtype)
    if value.kind == "maps":
        text = f"map({'string' if value.has_text_keys else 'int64'},{text})"
    if value.kind != "tensor":
        text = f"seq({text})"
    shape = value.shape if value.kind == "tensor" and value.shape else []
    return NodeArg(value.name, f"optional({text})" if value.is_optional else text, list(shape))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class OrtValue:
    """An input or output. It is in the host's memory, whichever device it was asked for on."""

    def __init__(self, content: Any, /) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """For the CPU it shares the memory of a dense array."""
        return cls(np.asarray(numpy_obj, order="C") if device_type == "cpu" else numpy_obj.copy())

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(as_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(np.zeros(shape, as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(np.asarray(np.from_dlpack(data), order="C"))

    def numpy(self) -> NDArray[Any]:
        if not isinstance(self._content, np.ndarray):
            raise Error("invalid_argument", "the value is not a tensor")
        return self._content

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_name(self.numpy().dtype)

    def element_type(self) -> int:
        return to_numbered(self.numpy(), "the value")[0]

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        copy_into(self.numpy(), np.asarray(data), "the new content")


def content_of(value: Any) -> Any:
    """What an OrtValue holds, be it tilefuse's or ONNX Runtime's. Anything else stays as it is."""
    if isinstance(value, OrtValue):
        return value._content
    return value.numpy() if type(value).__name__ == "OrtValue" else value


def copy_into(buffer: NDArray[Any], source: Any, role: str) -> None:
    if not isinstance(source, np.ndarray) or (source.dtype, source.shape) != (buffer.dtype, buffer.shape):
        given = f"{source.dtype}{list(source.shape)}" if isinstance(source, np.ndarray) else "not a tensor"
        raise Error(
            "invalid_argument", f"{role} is {given}, but its buffer is {buffer.dtype}{list(buffer.shape)}"
        )
    np.copyto(buffer, source)
