"""Tells the characters of the messages from the template's own in a rendered conversation.

The template is run a second time, on messages in which the characters that spell control tokens, such as `<`
and `|`, are replaced by unused ones. Those stand-ins pass through whatever the template joins, trims or cuts,
so a control token that is still there is the template's.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Musical symbols start here. Like punctuation, they are printable, have no case and are no part of a word.
_FIRST_STAND_IN = 0x1D000


class Mask:
    def __init__(self, characters: Collection[str] = (), used: Collection[str] = ()) -> None:
        unused = (code for code in range(_FIRST_STAND_IN, sys.maxunicode) if chr(code) not in used)
        self._stand_ins = {ord(character): next(unused) for character in characters}
        self._originals = {stand_in: code for code, stand_in in self._stand_ins.items()}

    def apply(self, value: Any) -> Any:
        return _translate(value, self._stand_ins)

    def remove(self, value: Any) -> Any:
        return _translate(value, self._originals)


def _translate(value: Any, table: Mapping[int, int]) -> Any:
    """Every string in nested lists and dicts, keys included."""
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, Mapping):
        return {_translate(key, table): _translate(item, table) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_translate(item, table) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


_NO_MASK = Mask()
_mask = ContextVar("mask", default=_NO_MASK)


class MaskedSandbox(ImmutableSandboxedEnvironment):
    """Lets a template search masked text as if it were not, as in `content.split('</think>')`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in "replace", "trim":
            self.filters[name] = _seeing_through(self.filters[name])
        self.tests.update(dict.fromkeys(["eq", "equalto", "=="], _seeing_through(operator.eq)))
        self.tests.update(dict.fromkeys(["ne", "!="], _seeing_through(operator.ne)))
        self.tests["in"] = _is_in

    def parse_masked(self, source: str) -> nodes.Template:
        tree = self.parse(source)
        _ComparisonsToTests().visit(tree)
        tree.set_environment(self)
        return tree

    @contextmanager
    def using(self, mask: Mask) -> Iterator[None]:
        previous = _mask.set(mask)
        try:
            yield
        finally:
            _mask.reset(previous)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        subject = getattr(function, "__self__", None)
        if type(subject) is str:
            function, arguments = _seeing_through(getattr(str, function.__name__)), (subject, *arguments)
        return super().call(context, function, *arguments, **keywords)


def _seeing_through(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*operands: Any, **keywords: Any) -> Any:
        mask, result = _mask.get(), function(*operands, **keywords)
        masked = [text for text in operands if isinstance(text, str) and mask.remove(text) != text]
        if not masked:
            return result
        true_result = function(
            *(mask.remove(one) if isinstance(one, str) else one for one in operands), **keywords
        )
        if isinstance(result, int):
            return true_result
        if isinstance(result, bytes) or mask.remove(result) == true_result:
            return result
        # What is made of a message is the message's. Of a mixture, nothing can be said.
        return mask.apply(true_result) if mask.apply(masked) == masked else result

    return call


def _is_in(item: Any, container: Any) -> bool:
    mask = _mask.get()
    if isinstance(container, str):
        return mask.remove(item) in mask.remove(container)
    return item in container or mask.remove(item) in container


class _ComparisonsToTests(NodeTransformer):
    """Jinja has no hook for `a == b` or `a in b`, but it has for `a is eq b` and `a is in b`."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        [right, *more] = node.ops
        name = {"eq": "eq", "ne": "eq", "in": "in", "notin": "in"}.get(right.op)
        if more or name is None:
            return node
        test = nodes.Test(node.expr, name, [right.expr], [], None, None, lineno=node.lineno)
        return test if name == right.op else nodes.Not(test, lineno=node.lineno)
