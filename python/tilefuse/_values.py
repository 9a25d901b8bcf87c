"""A plan takes and gives only tensors of numbers. This turns a model's other values into those, and back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._arrays import dtype_named, from_tensor, to_array, to_dense
from tilefuse._error import Error

_INT64 = np.dtype(np.int64)
_BOOL = np.dtype(np.bool_)


@dataclass(frozen=True)
class Value:
    """An input or output, as `ValueInfo` in model_info.h describes it."""

    name: str
    kind: Literal["tensor", "sequence", "maps"]
    is_optional: bool
    dtype: np.dtype[Any]
    bits: int
    is_text: bool
    shape: list[int | str | None] | None
    keys: list[int]
    has_text_keys: bool

    @staticmethod
    def of(fields: dict[str, Any]) -> Value:
        return Value(**{**fields, "dtype": dtype_named(fields["dtype"])})

    @property
    def is_plain(self) -> bool:
        return self.kind == "tensor" and not (self.is_optional or self.is_text)

    def dense(self, given: object) -> NDArray[Any] | _native.Tensor:
        """A native tensor is one that the session has borrowed from a GPU."""
        return given if type(given) is _native.Tensor else to_dense(given, self.name, self.dtype, self.bits)


class Interface:
    """What a model takes and gives."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.model = model
        self.inputs, self.outputs, self.overridable = (
            [Value.of(fields) for fields in model[role]] for role in ("inputs", "outputs", "overridable")
        )
        self.input_names = {value.name for value in self.inputs}
        self.output_names = [value.name for value in self.outputs]
        self._ids = {text: position for position, text in enumerate(model["strings"])}
        self._strings = np.array(model["strings"], object)
        self._takes_tensors = all(value.is_plain for value in self.inputs)
        self._gives_tensors = all(value.is_plain for value in self.outputs)

    def encode(
        self, feed: Mapping[str, Any], new_strings: dict[str, int]
    ) -> list[NDArray[Any] | _native.Tensor]:
        """The plan's inputs. It numbers the strings that the model does not know in `new_strings`."""
        if not hasattr(feed, "keys") or feed.keys() != self.input_names:
            self._check_names(feed)
        if self._takes_tensors:
            return [one.dense(feed[one.name]) for one in self.inputs]
        arrays: list[NDArray[Any] | _native.Tensor] = []
        for value in self.inputs:
            given = feed.get(value.name)
            if value.is_optional:
                arrays.append(np.array(given is not None))
                arrays += _packed(
                    [] if given is None else [given] if value.kind == "tensor" else given, value
                )
            elif value.kind == "sequence":
                arrays += _packed(given, value)
            elif value.is_text:
                arrays.append(self._numbered(given, value.name, new_strings))
            else:
                arrays.append(value.dense(given))
        return arrays

    def decode(self, tensors: list[_native.Tensor], new_strings: dict[str, int]) -> list[Any]:
        if self._gives_tensors:
            return [from_tensor(tensor, one.dtype, one.bits) for one, tensor in zip(self.outputs, tensors)]
        remaining = iter(tensors)
        return [self._decode_one(value, remaining, new_strings) for value in self.outputs]

    def _check_names(self, feed: object) -> None:
        names = [value.name for value in self.inputs]
        if not isinstance(feed, Mapping):
            problem = f"the inputs are a {type(feed).__name__}, but must map the names {names} to arrays"
        elif unknown := [name for name in feed if name not in self.input_names]:
            problem = f"the model has no input {unknown[0]!r}; its inputs are {names}"
        elif missing := [one.name for one in self.inputs if one.name not in feed and not one.is_optional]:
            problem = "missing inputs: " + ", ".join(map(repr, missing))
        else:
            return
        raise Error("invalid_argument", problem)

    def _numbered(self, given: object, name: str, new_strings: dict[str, int]) -> NDArray[np.int64]:
        holds_objects = getattr(given, "dtype", None) == np.dtype(object)

        def number(item: object) -> int:
            text = item.decode(errors="backslashreplace") if isinstance(item, bytes) else item
            if holds_objects:
                text = str(text)  # As ONNX Runtime does, which a table's missing values rely on.
            if not isinstance(text, str):
                raise Error("invalid_argument", f"input {name!r} holds {item!r}, but the model takes strings")
            if text in self._ids:
                return self._ids[text]
            return new_strings.setdefault(text, _native.first_unknown_string + len(new_strings))

        texts = np.asarray(given, object)
        return np.array([number(item) for item in texts.flat], np.int64).reshape(texts.shape)

    def _spelled(self, ids: NDArray[np.int64], name: str, new_strings: dict[str, int]) -> NDArray[Any]:
        table = (
            np.append(self._strings, np.array(list(new_strings), object)) if new_strings else self._strings
        )
        positions = np.where(
            ids < _native.first_unknown_string, ids, ids - _native.first_unknown_string + len(self._strings)
        )
        if positions.size and not 0 <= positions.min() <= positions.max() < len(table):
            raise Error("invalid_model", f"output {name!r} mixes strings and numbers")
        return table[positions.reshape(-1)].reshape(ids.shape)

    def _decode_one(
        self, value: Value, tensors: Iterator[_native.Tensor], new_strings: dict[str, int]
    ) -> Any:
        is_present = from_tensor(next(tensors), _BOOL, 8) if value.is_optional else True
        array = from_tensor(next(tensors), value.dtype, value.bits)
        if value.is_optional or value.kind == "sequence":
            items = _unpacked(array, from_tensor(next(tensors), _INT64, 64))
            return None if not is_present else items[0] if value.kind == "tensor" else items
        if value.kind == "maps":
            keys = self._strings[value.keys].tolist() if value.has_text_keys else value.keys
            return [dict(zip(keys, row)) for row in array.tolist()]
        return self._spelled(array, value.name, new_strings) if value.is_text else array


def _packed(given: object, value: Value) -> list[NDArray[Any]]:
    if not isinstance(given, Sequence):
        problem = f"input {value.name!r} is a {type(given).__name__}, but must be a list of arrays"
        raise Error("invalid_argument", problem)
    items = [to_array(item, value.name, value.dtype) for item in given]
    index = np.zeros((len(items), _native.sequence_index_width), np.int64)
    start = 0
    for row, item in zip(index, items):
        if 2 + item.ndim > len(row):
            raise Error("unsupported", f"input {value.name!r} has an item of over {len(row) - 2} axes")
        row[: 2 + item.ndim] = (start, item.ndim, *item.shape)
        start += item.size
    data = np.concatenate([np.empty(0, value.dtype), *(item.reshape(-1) for item in items)])
    return [to_dense(data, value.name, value.dtype, value.bits), index]


def _unpacked(data: NDArray[Any], index: NDArray[np.int64]) -> list[NDArray[Any]]:
    """Copies, since items may share elements, and one small item should not keep them all alive."""
    return [
        data[start : start + math.prod(sizes[:rank])].reshape(sizes[:rank]).copy()
        for start, rank, *sizes in index.tolist()
    ]
