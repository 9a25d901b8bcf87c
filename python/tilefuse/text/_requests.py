"""Turns a prompt and the options of text into what a generator takes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from tilefuse._error import Error
from tilefuse._generator import Generator, RequestOptions
from tilefuse.text._files import ModelFiles
from tilefuse.text._generation_config import SamplingDefaults, start_tokens
from tilefuse.text._grammars import Grammars, Guide, json_rule
from tilefuse.text._prompts import PromptFormat
from tilefuse.text._replies import ReplyReader
from tilefuse.text._tools import Calling, call_format, functions_of

if TYPE_CHECKING:
    from tilefuse.text._prompts import Prompt


class PromptOptions(TypedDict, total=False):
    raw: bool
    tools: Sequence[Mapping[str, Any]] | None
    template_options: Mapping[str, Any] | None
    prefill: str | None


class ReplyOptions(TypedDict, total=False):
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | None
    grammar: str | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class TextOptions(RequestOptions, PromptOptions, ReplyOptions, total=False):
    pass


_OWN_OPTIONS = {*PromptOptions.__annotations__, *ReplyOptions.__annotations__}


@dataclass(frozen=True)
class TextRequest:
    tokens: list[int]
    """Of the caller's prompt."""
    prompt: list[int]
    """The generator's. It differs where an encoder takes the caller's."""
    options: dict[str, Any]
    guide: Callable[[], Guide] | None
    reader: Callable[[int], ReplyReader]
    """Makes the reader for the sample of that number."""


class RequestBuilder:
    """Holds a model's tokenizer, templates and settings. Threads may share one."""

    def __init__(self, generator: Generator, files: ModelFiles) -> None:
        self.format = PromptFormat(files)
        self._sampling = SamplingDefaults(files, generator.takes_encoder_inputs)
        self._start_tokens = start_tokens(files) if generator.takes_encoder_inputs else None
        self._vocabulary_size = generator.vocabulary_size
        # Configurations keep their defaults even where the vocabulary was cut.
        self._stop_tokens = [token for token in self.format.stop_tokens if 0 <= token < self._vocabulary_size]
        self._grammars: Grammars | None = None
        self._grammars_lock = threading.Lock()

    def encode(self, prompt: Prompt, options: PromptOptions) -> list[int]:
        tools, prefill = options.get("tools") or (), options.get("prefill") or ""
        template_options = options.get("template_options") or {}
        if tools:
            call_format(self.format.tool_template)
        if isinstance(prompt, str) and self._is_raw(options):
            if tools or prefill or template_options:
                raise Error("invalid_argument", "tools, template_options and prefill need a chat template")
            return self.format.encode_text(prompt)
        if options.get("raw"):
            raise Error("invalid_argument", "a raw prompt must be text")
        if not isinstance(prefill, str) or not isinstance(template_options, Mapping):
            raise Error("invalid_argument", "prefill must be text, and template_options a dict")
        return self.format.encode_chat(prompt, tools, template_options, prefill)

    def build(self, tokens: list[int], options: TextOptions) -> TextRequest:
        """`tokens` are from `encode`, with the same options."""
        sampling = self._sampling.fill({key: one for key, one in options.items() if key not in _OWN_OPTIONS})
        sampling["stop_tokens"] = [*self._stop_tokens, *sampling.get("stop_tokens", ())]
        prompt = tokens
        if self._start_tokens is not None:
            prompt, sampling["encoder_inputs"] = (
                self._start_tokens,
                {"input_ids": np.array([tokens], np.int64)},
            )
        # A reply is a text of its own, but a continuation keeps the space that joins it to the prompt.
        is_continued = self._start_tokens is None and (self._is_raw(options) or options.get("prefill"))
        context = prompt if is_continued else []
        stop, calling = _stop_strings(options.get("stop")), self._calling(options)
        reader = partial(ReplyReader, self.format.tokenizer, context, stop, calling)
        return TextRequest(tokens, prompt, sampling, self._guide(options, calling), reader)

    def _is_raw(self, options: PromptOptions) -> bool:
        return bool(options.get("raw")) or self.format.template is None

    def _calling(self, options: TextOptions) -> Calling | None:
        functions, choice = functions_of(options.get("tools") or ()), options.get("tool_choice") or "auto"
        several = options.get("parallel_tool_calls") is not False
        if isinstance(choice, Mapping):
            [name] = functions_of([choice])
            if name not in functions:
                raise Error("invalid_argument", f"tool_choice names {name!r}, which is not among the tools")
            functions, several = {name: functions[name]}, False
        elif choice not in ("auto", "required"):
            raise Error(
                "invalid_argument", f"tool_choice is {choice!r}, but must be 'auto', 'required' or a tool"
            )
        elif not functions:
            if choice == "required":
                raise Error("invalid_argument", "tool_choice requires a call, but there are no tools")
            return None
        if options.get("grammar") is not None or options.get("prefill"):
            raise Error("invalid_argument", "tools cannot be combined with a grammar or a prefilled reply")
        form = call_format(self.format.tool_template)
        return Calling(form, functions, choice != "auto", several, options.get("json_schema"))

    def _guide(self, options: TextOptions, calling: Calling | None) -> Callable[[], Guide] | None:
        schema, source = options.get("json_schema"), options.get("grammar")
        if source is not None and (schema is not None or not isinstance(source, str)):
            raise Error("invalid_argument", "a grammar must be text, and cannot be combined with a schema")
        if calling:
            source = calling.grammar(self._shared_grammars())
        elif schema is not None:
            source = f"start: {json_rule(schema)}"
        return (
            None if source is None else self._shared_grammars().compile(source, options.get("prefill") or "")
        )

    def _shared_grammars(self) -> Grammars:
        with self._grammars_lock:
            if self._grammars is None:
                self._grammars = Grammars(self.format.tokenizer, self._vocabulary_size, self._stop_tokens)
            return self._grammars


def _stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(one, str) and one for one in strings):
        raise Error("invalid_argument", "stop must be strings, none of them empty")
    return strings
