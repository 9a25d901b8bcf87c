from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._arrays import to_numbered
from tilefuse._integers import to_tokens
from tilefuse._plan import Divergence, Plan, native_plan


def compare(
    model: str | os.PathLike[str],
    plan: Plan,
    samples: Iterable[Mapping[str, NDArray[Any]] | Sequence[int]] = (),
    *,
    data_folder: str | os.PathLike[str] | None = None,
) -> Divergence:
    """Runs a plan beside the ONNX file that it was compiled from.

    A sample maps names to arrays, or is a list of tokens. Without samples, a model of text makes its own.
    """
    named = [
        sample
        if isinstance(sample, Mapping)
        else {"input_ids": np.array(to_tokens(sample, "a sample"), np.int64)}
        for sample in samples
    ]
    arrays = [[(name, *to_numbered(np.asarray(array), name)) for name, array in one.items()] for one in named]
    options = [] if data_folder is None else [("data_folder", os.fsencode(data_folder))]
    return Divergence(*_native.compare(Path(model), native_plan(plan), options, arrays))
