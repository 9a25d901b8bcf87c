from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefuse import _native
from tilefuse._compile import Model, compile
from tilefuse._error import Error
from tilefuse._plan import Plan, TensorInfo
from tilefuse._session import Session

_PROVIDER = "TilefuseExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


def _describe(tensor: TensorInfo, named_axes: set[int | str]) -> NodeArg:
    name = tensor.dtype.name
    name = _TYPE_NAMES.get(name, name.replace("_", "").replace("e2m1fn", "e2m1").replace("e8m0fnu", "e8m0"))
    shape = [size if isinstance(size, int) or size in named_axes else None for size in tensor.shape]
    return NodeArg(tensor.name, f"tensor({name})", shape)


def _named_axes(plan: Plan) -> set[int | str]:
    """One that the model does not name is called after its input."""
    return {
        size for one in plan.inputs for axis, size in enumerate(one.shape) if size != f"{one.name}[{axis}]"
    }


class InferenceSession:
    """Stands in for ONNX Runtime's. It takes a model or a plan, and any keywords of `tilefuse.compile`.

    Of `sess_options`, only `intra_op_num_threads` counts. The other arguments of ONNX Runtime's do not.
    `seed` is as for `Session`.
    """

    def __init__(
        self,
        path_or_bytes: Model | Plan,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        enable_fallback: object = None,
        disabled_optimizers: object = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        model = path_or_bytes
        if isinstance(model, (str, os.PathLike)) and _native.Plan.is_plan_file(Path(model)):
            model = Plan.load(model)
        if isinstance(model, Plan) and options:
            raise Error(
                "invalid_argument", f"a plan is compiled already, so it takes no {next(iter(options))}"
            )
        self._plan = model if isinstance(model, Plan) else compile(model, **options)
        threads = getattr(sess_options, "intra_op_num_threads", None)
        self._session = Session(self._plan, threads=threads, seed=seed)
        self._types = {tensor.name: tensor.dtype for tensor in self._plan.inputs}
        self._named_axes = _named_axes(self._plan)
        self._outputs = [tensor.name for tensor in self._plan.outputs]

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(tensor, self._named_axes) for tensor in self._plan.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(tensor, self._named_axes) for tensor in self._plan.outputs]

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[NDArray[Any]]:
        """Gives the named outputs, or all. An input may also be a list, which takes the model's type."""
        if isinstance(input_feed, Mapping) and list in map(type, input_feed.values()):
            input_feed = {name: self._as_array(name, value) for name, value in input_feed.items()}
        outputs = self._session.run(input_feed)
        try:
            return [outputs[name] for name in output_names or self._outputs]
        except KeyError as error:
            problem = f"the model has no output {error}; its outputs are {self._outputs}"
            raise Error("invalid_argument", problem) from None

    def _as_array(self, name: str, value: object) -> object:
        if type(value) is not list:
            return value
        try:
            array = np.array(value, self._types.get(name))
        except (TypeError, ValueError, OverflowError) as error:
            raise Error("invalid_argument", f"input {name!r} is not an array of numbers: {error}") from None
        if "int" in array.dtype.name and not np.array_equal(array.tolist(), value):
            raise Error("invalid_argument", f"input {name!r} holds values that are not {array.dtype}")
        return array
