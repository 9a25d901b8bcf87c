from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from tilefuse import _native
from tilefuse._plan import Plan


def compile(
    model: str | os.PathLike[str],
    *,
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
) -> Plan:
    """Compiles an ONNX file. The options are the flags of `tilefuse compile`."""
    compiled = _native.compile(
        Path(model),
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
    )
    return Plan(compiled)
