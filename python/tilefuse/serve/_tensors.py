"""Tensors as KServe's protocol writes them: in JSON, or as bytes that follow it."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DATATYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_JSON_TYPES: dict[str, tuple[type, ...]] = {"b": (bool,), "i": (int,), "u": (int,), "O": (str,)}
_LENGTH = struct.Struct("<I")


def from_json(data: list[Any], datatype: str, shape: Sequence[int]) -> NDArray[Any]:
    """`data` is flat or nested. Raises ValueError or OverflowError rather than change a value's kind."""
    dtype, items = DATATYPES[datatype], np.array(data, object)
    allowed = _JSON_TYPES.get(dtype.kind, (int, float))
    if set(map(type, items.ravel())).difference(allowed):
        raise ValueError(f"its data are not all of the type {datatype}")
    if items.shape not in (tuple(shape), (math.prod(shape),)) and (items.size or math.prod(shape)):
        raise ValueError(f"its data have the shape {list(items.shape)}")
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    if limits and (items.min(initial=0) < limits.min or items.max(initial=0) > limits.max):
        raise ValueError(f"its data are out of the range of {datatype}")
    with np.errstate(over="ignore"):
        numbers = items.astype(np.float64) if float in allowed else items
        array: NDArray[Any] = numbers.astype(dtype).reshape(shape)
    return array


def from_bytes(data: memoryview, datatype: str, shape: Sequence[int]) -> NDArray[Any]:
    if datatype == "BOOL":
        return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)
    if datatype != "BYTES":
        return np.frombuffer(data, DATATYPES[datatype]).reshape(shape)
    texts, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("its last string is cut short")
        texts.append(str(data[start:end], "utf-8"))
    return np.array(texts, object).reshape(shape)


def to_json(array: NDArray[Any]) -> list[Any]:
    is_float = NAMES[array.dtype].startswith(("FP", "BF"))
    if is_float and not np.isfinite(array).all():
        raise ValueError("it holds NaN or infinity, which JSON cannot; ask for it with binary_data")
    return list((array.astype(np.float64) if is_float else array).ravel().tolist())


def to_bytes(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, array.flat))
