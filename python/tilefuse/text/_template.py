"""Chat templates, with the settings and helpers that their authors have in transformers."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from tilefuse._error import Error
from tilefuse.text._masking import Mask, MaskedSandbox


class Conversation(NamedTuple):
    text: str
    masked_text: str
    """What the template makes of the masked messages."""
    mask: Mask


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # A template is a program that came with a download.
        self._sandbox = MaskedSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self._sandbox.filters["tojson"] = _to_json
        self._sandbox.globals.update(special_tokens, raise_exception=_refuse)
        try:
            tree = self._sandbox.parse_masked(source)
            literals = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            literals += [node.data for node in tree.find_all(nodes.TemplateData)]
            self._template = self._sandbox.from_string(tree)
        except TemplateError as error:
            raise Error("invalid_model", f"the chat template is malformed: {error}") from error
        self.own_text = "\0".join([*literals, *special_tokens.values()])
        """All the strings that the template can write of its own."""

    def render(self, messages: Sequence[Mapping[str, Any]], markup: Collection[str]) -> Conversation:
        """The conversation, up to where the assistant's next message starts. `markup` is what to mask."""
        now = datetime.now()

        def run(messages: object) -> str:
            return self._template.render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                strftime_now=lambda form: now.strftime(form),
            )

        try:
            mask = Mask(markup, used={*self.own_text, *_to_json(messages, default=_as_dict)})
            text, masked = run(messages), mask.apply(messages)
            with self._sandbox.using(mask):
                return Conversation(text, text if masked == messages else run(masked), mask)
        except Exception as error:  # Its expressions can raise whatever Python's can.
            raise Error("invalid_argument", f"the chat template fails on these messages: {error}") from error


def _as_dict(value: object) -> dict[Any, Any]:
    """The text inside any other object would be out of the mask's reach."""
    if not isinstance(value, Mapping):
        raise TypeError(f"they hold a {type(value).__name__}, which is none of JSON's types")
    return dict(value)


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
