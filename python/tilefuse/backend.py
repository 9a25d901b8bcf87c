"""tilefuse as an ONNX Backend. It needs the package `onnx`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tilefuse import _native
from tilefuse._error import Error
from tilefuse._jit import JitRunner

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _by_name(names: list[str], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, (list, tuple)) else [inputs]
    if len(values) != len(names):
        raise Error("invalid_argument", f"there are {len(values)} inputs, but the model takes {names}")
    return dict(zip(names, values))


class _Prepared(BackendRep):
    def __init__(self, runner: JitRunner) -> None:
        self._runner = runner
        self._inputs = [value.name for value in runner.interface.inputs]
        self._results = namedtupledict("Outputs", runner.interface.output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a list, a mapping or one array. The results go by position or by name."""
        return self._results(*self._runner.run(_by_name(self._inputs, inputs)))


class _Tilefuse(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """The options are those of `tilefuse.compile`."""
        if not cls.supports_device(device):
            raise Error("unsupported", f"there is no device {device!r}; tilefuse runs on 'CPU'")
        return _Prepared(JitRunner.of(model, options))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except Error as error:
            if error.kind != "unsupported":
                raise
            return False
        return True

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        given = _by_name([name for name in node.input if name], inputs)
        arrays = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = min(onnx.defs.onnx_opset_version(), _native.newest_opset)
        opset = helper.make_opsetid("", options.pop("opset_version", newest))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)


is_compatible = _Tilefuse.is_compatible
prepare = _Tilefuse.prepare
run_model = _Tilefuse.run_model
run_node = _Tilefuse.run_node
supports_device = _Tilefuse.supports_device
