"""From the caller's arrays to the dense memory that a session takes, and back."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._error import Error

# By DLPack's codes.
_DLPACK_TYPES = {
    0: "int{bits}",
    1: "uint{bits}",
    2: "float{bits}",
    4: "bfloat16",
    5: "complex{bits}",
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


def dtype_named(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


def dtype_numbered(number: int) -> np.dtype[Any]:
    """As ONNX numbers the types."""
    for own, name, _ in _native.element_types:
        if own == number:
            return dtype_named(name)
    raise Error("unsupported", f"there is no element type {number}")


def dtype_of_dlpack(code: int, bits: int) -> np.dtype[Any] | None:
    return dtype_named(_DLPACK_TYPES[code].format(bits=bits)) if code in _DLPACK_TYPES else None


def dlpack_code(dtype: np.dtype[Any]) -> int | None:
    names = {name.format(bits=8 * dtype.itemsize): code for code, name in _DLPACK_TYPES.items()}
    return names.get(dtype.name)


def export_dlpack(value: Any, name: str, **options: int) -> object:
    try:
        try:
            return value.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # From before DLPack had versions.
            return value.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise Error("invalid_argument", f"input {name!r} cannot be read through DLPack: {error}") from error


def to_numbered(array: NDArray[Any], name: str) -> tuple[int, NDArray[Any]]:
    """ONNX's number for its type, and its dense elements."""
    for number, own, bits in _native.element_types:
        if own == array.dtype.name:
            return number, to_dense(array, name, dtype_named(own), bits)
    raise Error("unsupported", f"{name!r} is {array.dtype}, which is not one of ONNX's types of numbers")


def to_array(value: object, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = value if type(value) is np.ndarray else _to_numpy(value, name)
    if array.dtype != dtype:
        raise Error("invalid_argument", f"input {name!r} is {array.dtype}, but the model takes {dtype}")
    return array


def to_dense(value: object, name: str, dtype: np.dtype[Any], bits: int) -> NDArray[Any]:
    """Copies only if the elements are strided, misaligned or smaller than a byte."""
    array = to_array(value, name, dtype)
    if bits < 8:
        return _pack(array, bits)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def check_writable(value: object, name: str) -> None:
    """A copy would lose what the run writes, and read-only memory may not take it."""
    if not isinstance(value, np.ndarray) or not value.flags.carray:
        problem = f"input {name!r} is written in place, so it must be a dense and writable NumPy array"
        raise Error("invalid_argument", problem)


def from_tensor(tensor: _native.Tensor, dtype: np.dtype[Any], bits: int) -> NDArray[Any]:
    if bits < 8:
        return _unpack(tensor, bits).view(dtype)
    return np.ndarray(tensor.shape(), dtype, tensor)


def _to_numpy(value: Any, name: str) -> NDArray[Any]:
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        problem = f"input {name!r} is a {type(value).__name__}, but must be a NumPy or DLPack array"
        raise Error("invalid_argument", problem)
    viewed = _native.view_dlpack(export_dlpack(value, name))
    if viewed is None or (dtype := dtype_of_dlpack(viewed[0], 8 * viewed[1].itemsize)) is None:
        problem = f"input {name!r} is not in the CPU's memory, or has a DLPack type that tilefuse cannot read"
        raise Error("invalid_argument", problem)
    return viewed[1].view(dtype)


def _pack(array: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """ml_dtypes gives each element a byte. The result keeps the shape, and starts with the packed bytes."""
    codes = array.view(np.uint8).reshape(-1) & ((1 << bits) - 1)
    packed = np.zeros(array.size, np.uint8)
    for place, shift in enumerate(range(0, 8, bits)):
        part = codes[place :: 8 // bits]
        packed[: part.size] |= part << shift
    return packed.reshape(array.shape)


def _unpack(tensor: _native.Tensor, bits: int) -> NDArray[np.uint8]:
    shape = tensor.shape()
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = (np.frombuffer(tensor, np.uint8)[:, None] >> shifts) & np.uint8((1 << bits) - 1)
    return codes.reshape(-1)[: math.prod(shape)].reshape(shape)
