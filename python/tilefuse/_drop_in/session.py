from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilefuse import _native
from tilefuse._compile import Model
from tilefuse._drop_in import environment
from tilefuse._drop_in import options as session_options
from tilefuse._drop_in.binding import IOBinding
from tilefuse._drop_in.environment import CPU, CUDA, Providers
from tilefuse._drop_in.values import ModelMetadata, NodeArg, OrtValue, content_of, describe
from tilefuse._error import Error
from tilefuse._jit import JitRunner
from tilefuse._plan import Plan, native_plan
from tilefuse._session import PlanRunner
from tilefuse._values import Value

_NO_VERSION = 2**63 - 1  # As ONNX Runtime reports it.
_ARRAYS = {np.ndarray}


class InferenceSession:
    """Stands in for ONNX Runtime's. It takes a model or a plan, and any keywords of `tilefuse.compile`.

    `seed` is as for `Session`.
    """

    def __init__(
        self,
        path_or_bytes: Model | Plan,
        sess_options: object = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        enable_fallback: object = None,
        disabled_optimizers: object = None,
        read_config_from_model: object = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        model = path_or_bytes
        # Optimum reads this one.
        self._model_path = os.fspath(model) if isinstance(model, (str, os.PathLike)) else None
        self._sess_options = sess_options or session_options.SessionOptions()
        threads = getattr(sess_options, "intra_op_num_threads", None)
        threads = None if threads == -1 else threads  # Many callers write this for the default.
        seed = environment.default_seed if seed is None else seed
        asked = session_options.compile_options(sess_options)
        replacements = session_options.replacements(sess_options)
        self._provider, self._settings = environment.choose_provider(providers, provider_options)

        if self._model_path is not None and _native.Plan.is_plan_file(Path(self._model_path)):
            model = Plan.load(self._model_path)
        self._runner: PlanRunner | JitRunner
        if isinstance(model, Plan):
            if options or replacements.get("initializers"):
                refused = next(iter(options), "initializers")
                raise Error("invalid_argument", f"a plan is compiled already, so it takes no {refused}")
            self._runner = PlanRunner(model, threads, seed)
            self._target = native_plan(model).target()
        else:
            chosen = asked | environment.compile_options(self._provider, self._settings) | options
            self._runner = JitRunner.of(model, chosen, **replacements, threads=threads, seed=seed)
            self._target = chosen["target"] or "cpu"

    def get_inputs(self) -> list[NodeArg]:
        return [describe(value) for value in self._runner.interface.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [describe(value) for value in self._runner.interface.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """A plan has them compiled in for good."""
        is_model = isinstance(self._runner, JitRunner)
        return [describe(value) for value in self._runner.interface.overridable if is_model]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._runner.interface.model
        names = "producer_name", "graph_name", "domain", "description", "graph_description"
        return ModelMetadata(
            **{name: model[name] for name in names},
            version=_NO_VERSION if model["version"] is None else model["version"],
            custom_metadata_map=dict(model["metadata"]),
        )

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CUDA, CPU] if self._target == "cuda" else [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        settings = {key: str(value) for key, value in self._settings.items()}
        return {name: settings if name == self._provider else {} for name in self.get_providers()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        provider, settings = environment.choose_provider(providers, provider_options)
        wanted = environment.compile_options(provider, settings)
        if wanted["target"] != self._target or (provider == CUDA and settings != self._settings):
            if not isinstance(self._runner, JitRunner):
                raise Error(
                    "invalid_argument", f"the plan is compiled for {self._target!r}, so it cannot move"
                )
            self._runner = self._runner.with_options(wanted)
        self._provider, self._settings, self._target = provider, settings, wanted["target"]

    def enable_fallback(self) -> None:
        """tilefuse never changes its provider by itself."""

    def disable_fallback(self) -> None:
        """tilefuse never changes its provider by itself."""

    def end_profiling(self) -> str:
        """No profile is written, so its file's name is empty."""
        return ""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Gives the named outputs, or all. An input may also be a list, which takes the model's type."""
        if run_options is not None and getattr(run_options, "terminate", False):
            raise Error("invalid_argument", "the run's options say to terminate")
        if isinstance(input_feed, Mapping) and not _ARRAYS.issuperset(map(type, input_feed.values())):
            interface = self._runner.interface
            declared = {value.name: value for value in interface.inputs + interface.overridable}
            input_feed = {name: _converted(given, declared.get(name)) for name, given in input_feed.items()}
        outputs = self._runner.run(input_feed)
        names = self._runner.interface.output_names
        if not output_names or output_names == names:
            return outputs
        by_name = dict(zip(names, outputs))
        try:
            return [by_name[name] for name in output_names]
        except KeyError as error:
            raise Error(
                "invalid_argument", f"the model has no output {error}; its outputs are {names}"
            ) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        return [OrtValue(output) for output in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: object = None,
    ) -> None:
        """On another thread, the callback gets the outputs, `user_data` and an error's message, if any."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Error as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        iobinding._run(functools.partial(self.run, run_options=run_options))


def _converted(given: object, value: Value | None) -> object:
    """Gives arrays for OrtValues, and for lists of numbers."""
    given = content_of(given)
    if type(given) is not list or value is None or value.is_text:
        return given
    if value.kind == "sequence":
        return [_from_list(item, value) if type(item) is list else content_of(item) for item in given]
    return _from_list(given, value)


def _from_list(numbers: list[Any], value: Value) -> object:
    try:
        array = np.array(numbers, value.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error("invalid_argument", f"input {value.name!r} is not an array of numbers: {error}") from None
    if "int" in array.dtype.name and not np.array_equal(array.tolist(), numbers):
        raise Error("invalid_argument", f"input {value.name!r} holds values that are not {array.dtype}")
    return array
