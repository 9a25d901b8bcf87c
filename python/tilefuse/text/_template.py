"""Chat templates, with the settings and helpers that their authors have in transformers."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.parser import Parser

from tilefuse._error import Error
from tilefuse.text._masking import Mask, MaskedSandbox

_GIVEN = {"messages", "tools", "add_generation_prompt", "strftime_now"}


class Conversation(NamedTuple):
    text: str
    masked_text: str
    """What the template makes of the masked messages."""
    mask: Mask

    def before(self, marker: str) -> Conversation:
        text, found, _ = self.text.rpartition(marker)
        masked, found_masked, _ = self.masked_text.rpartition(self.mask.apply(marker))
        if not (found and found_masked):
            raise Error("invalid_argument", "this chat template does not write the prefilled reply as it is")
        return Conversation(text, masked, self.mask)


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
            names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
            free = find_undeclared_variables(tree)
            self._template = self._sandbox.from_string(tree)
        except TemplateError as error:
            raise Error("invalid_model", f"the chat template is malformed: {error}") from error
        self.own_text = "\0".join([*literals, *special_tokens.values()])
        """All the strings that the template can write of its own."""
        self.words = {*names, *attributes, *literals}
        """Every variable and field that it can read is among these."""
        self.options = {name for name in (free & names) - _GIVEN if not name.endswith("_token")}
        """The variables that a caller may set."""

    def render(self, variables: Mapping[str, Any], markup: Collection[str]) -> Conversation:
        """`markup` is what to mask in the variables' values."""
        now = datetime.now()

        def run(values: Mapping[str, Any]) -> str:
            defaults = {"tools": None, "documents": None, "strftime_now": lambda form: now.strftime(form)}
            return self._template.render({**defaults, **values})

        try:
            mask = Mask(markup, used={*self.own_text, *_to_json(variables, default=_as_dict)})
            text, masked = run(variables), {name: mask.apply(value) for name, value in variables.items()}
            with self._sandbox.using(mask):
                return Conversation(text, text if masked == variables else run(masked), mask)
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
