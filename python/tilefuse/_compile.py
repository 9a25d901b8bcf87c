from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, Union, runtime_checkable

from tilefuse import _native
from tilefuse._error import Error
from tilefuse._plan import Plan


@runtime_checkable
class _Message(Protocol):
    """What is needed of an `onnx.ModelProto`, so that nothing here imports `onnx`."""

    def SerializeToString(self) -> bytes: ...


Model = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, _Message]


def _serialized(model: object) -> bytes:
    if isinstance(model, (bytes, bytearray, memoryview)):
        return bytes(model)
    if isinstance(model, _Message):
        return model.SerializeToString()
    problem = f"the model is a {type(model).__name__}, but must be a path, bytes or an onnx.ModelProto"
    raise Error("invalid_argument", problem)


def compile(
    model: Model,
    *,
    data_folder: str | os.PathLike[str] | None = None,
    dims: Mapping[str, int] | None = None,
    keep_inputs: Sequence[str] = (),
    fuse: bool = True,
    quantize: str | None = None,
    block_size: int | None = None,
    activations: Literal["float", "int8"] | None = None,
    exclude: Sequence[str] = (),
    paged_kv: bool = False,
    kv_type: Literal["float32", "float16"] | None = None,
    tile: tuple[int, int, int] | None = None,
    split_k: int | None = None,
    tensor_parallel: int = 1,
    comm_turns: int | None = None,
    target: Literal["cpu", "cuda"] = "cpu",
    tf32: bool = False,
) -> Plan:
    """Compiles an ONNX model. External data lies beside its file, or in `data_folder`.

    The other options are the flags of `tilefuse compile`.
    """
    if isinstance(model, (str, os.PathLike)):
        compile_with = partial(_native.compile_file, Path(model))
    else:
        compile_with = partial(_native.compile_bytes, _serialized(model))
    compiled = compile_with(
        data_folder=data_folder,
        dims=dims,
        keep_inputs=keep_inputs,
        fuse=fuse,
        quantize=quantize,
        block_size=block_size,
        activations=activations,
        exclude=exclude,
        paged_kv=paged_kv,
        kv_type=kv_type,
        tile=tile,
        split_k=split_k,
        tensor_parallel=tensor_parallel,
        comm_turns=comm_turns,
        target=target,
        tf32=tf32,
    )
    return Plan(compiled)
