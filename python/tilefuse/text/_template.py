"""Chat templates, with the settings and helpers that their authors have in transformers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilefuse._error import Error


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, object]) -> None:
        # A template is a program that came with a download.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(source, {**special_tokens, **helpers})
        except TemplateError as error:
            raise Error("invalid_model", f"the chat template is malformed: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's next message starts."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # Its expressions can raise whatever Python's can.
            raise Error("invalid_argument", f"the chat template fails on these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
