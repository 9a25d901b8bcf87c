"""Tools: how each family of models writes a call, the grammar that holds it to that, and reading it back."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilefuse._error import Error
from tilefuse.text._grammars import Grammars, json_rule
from tilefuse.text._markers import MarkerSearch
from tilefuse.text._template import ChatTemplate

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]
    """A template that asks for this format can write all of these."""
    opening: str | None
    """The tag after which prose gives way to calls. Without one, a reply is either prose or a call."""
    closing: str | None
    calls: str
    """In Lark, what follows the opening: a `call`, which is a JSON object, and in `{more}` any others."""
    more: str
    arguments_key: str = "arguments"


_FORMATS = (
    # Hermes and Qwen.
    CallFormat(
        ("<tool_call>", '"arguments"'),
        "<tool_call>",
        "</tool_call>",
        r'"\n" call "\n" closing {more}',
        r'("\n" opening "\n" call "\n" closing)*',
    ),
    # Mistral.
    CallFormat(("[TOOL_CALLS]", '"id"'), "[TOOL_CALLS]", None, '" "? "[" call {more} "]"', '(", " call)*'),
    # Llama 3.
    CallFormat(("<|start_header_id|>", '"parameters"'), None, None, "call", "", "parameters"),
)


def call_format(template: ChatTemplate | None) -> CallFormat:
    if template is None or "tools" not in template.words:
        raise Error("unsupported", "this model's chat template takes no tools")
    for known in _FORMATS:
        if all(sign in template.own_text for sign in known.signs):
            return known
    problem = (
        "this model's chat template writes tool calls in none of the formats of Hermes, Llama 3 or Mistral"
    )
    raise Error("unsupported", problem)


def functions_of(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    functions = {}
    for tool in tools:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise Error("invalid_argument", f"a tool must be {form}")
        if not re.fullmatch(r"[\w.-]+", function["name"]) or function["name"] in functions:
            raise Error(
                "invalid_argument", f"{function['name']!r} is no name for a tool, or is the name of two"
            )
        functions[function["name"]] = function
    return functions


@dataclass(frozen=True)
class Calling:
    """The calls that one request allows."""

    format: CallFormat
    functions: Mapping[str, Mapping[str, Any]]
    is_required: bool
    allows_several: bool
    schema: Mapping[str, Any] | None
    """For a reply that is no call."""

    def grammar(self, grammars: Grammars) -> str:
        form, names = self.format, list(self.functions)
        rules = {
            "calls": form.calls.format(more=form.more if self.allows_several else ""),
            "call": " | ".join(f"call{index}" for index in range(len(names))),
            "TEXT": r"/(?s:.*)/",
            **self._start_rules(grammars),
        }
        for rule, tag in ("opening", form.opening), ("closing", form.closing):
            if tag:
                rules[rule] = " | ".join(filter(None, [grammars.token_rule(tag), json.dumps(tag)]))
        for index, (name, function) in enumerate(self.functions.items()):
            # In JSON's own lexemes. The lexer is greedy, so a longer one would shut out a schema's reply.
            lexemes = "{", '"name"', ": ", f'"{name}"', ", ", f'"{form.arguments_key}"', ": "
            head = " ".join(map(json.dumps, lexemes))
            parameters = function.get("parameters", _NO_PARAMETERS)
            if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
                raise Error("invalid_argument", f"the parameters of {name!r} must be the schema of an object")
            arguments = json_rule({**parameters, "type": "object"}, is_strict=bool(function.get("strict")))
            rules[f"call{index}"] = f'{head} arguments{index} "}}"'
            rules[f"arguments{index}"] = arguments
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def _start_rules(self, grammars: Grammars) -> dict[str, str]:
        opening = self.format.opening
        # Llama may announce a call with this token.
        tag = "<|python_tag|>" if opening is None else opening
        token = grammars.token_rule(tag)
        only_calls = "opening calls" if opening else f"{token}? calls" if token else "calls"
        if self.is_required:
            return {"start": only_calls}
        if self.schema is not None:
            return {"start": f"{only_calls} | reply", "reply": json_rule(self.schema)}
        # Tokens such as <think> match no text, so they must be allowed by their numbers.
        others = grammars.special_tokens_rule(but=tag)
        earlier = f"(TEXT {others})*" if others else ""
        if opening is None:
            return {"start": f"{only_calls} | PROSE?", "PROSE": r"/[^{](?s:.*)/"}
        return {
            "start": f"{earlier} (TEXT | spelled calls{f' | TEXT {token} calls' if token else ''})",
            "spelled[lazy]": f"TEXT {json.dumps(opening)}",
        }


class CallReader:
    """Passes a reply's prose on, and keeps its calls until the end."""

    def __init__(self, calling: Calling) -> None:
        self._calling = calling
        self._is_only_at_start = calling.format.opening is None or calling.schema is not None
        self._search = MarkerSearch([calling.format.opening or "{"])

    def add(self, piece: str) -> str:
        text = self._search.add(piece)
        if text and self._is_only_at_start:
            text += self._search.held
            self._search = MarkerSearch([])
        return text

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the prose, and the calls that are whole."""
        text, key, calls, end = self._search.held, self._calling.format.arguments_key, [], 0
        while self._search.is_found and (start := text.find("{", end)) >= 0:
            try:
                call, end = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError):
                break
            if list(call) != ["name", key] or call["name"] not in list(self._calling.functions):
                break
            calls.append(ToolCall(_call_id(), call["name"], call[key]))
        return "" if calls else text, calls


def _call_id() -> str:
    """Mistral's templates refuse any but nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
