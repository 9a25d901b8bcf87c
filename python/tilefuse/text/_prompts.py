"""How a model wants its prompts, and how it ends its replies."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilefuse._error import Error
from tilefuse.text._control import ControlTokens
from tilefuse.text._files import ModelFiles
from tilefuse.text._generation_config import end_tokens
from tilefuse.text._template import ChatTemplate
from tilefuse.text._tokenizer import frame, load_tokenizer, named_tokens, read_settings, token_named, tokenize

if TYPE_CHECKING:
    from typing_extensions import TypeAlias

    Prompt: TypeAlias = "str | Sequence[Mapping[str, Any]]"


class PromptFormat:
    def __init__(self, files: ModelFiles) -> None:
        self.settings = settings = read_settings(files)
        self.tokenizer = load_tokenizer(files, settings)
        files.check_not_missed("tokenizer_config.json")
        self._bos, eos = (token_named(self.tokenizer, settings, name) for name in ("bos_token", "eos_token"))
        self.stop_tokens = end_tokens(files) + ([] if eos is None else [eos])
        templates = {
            name: ChatTemplate(source, named_tokens(settings))
            for name, source in _template_sources(files, settings).items()
        }
        self.template = templates.get("default")
        self.tool_template = templates.get("tool_use", self.template)
        if self.template:
            own_text = "\0".join(template.own_text for template in templates.values())
            self._control = ControlTokens(self.tokenizer, self.stop_tokens, own_text)
        else:
            _ = self._frame  # Faulty settings are reported at once.
            self.tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))

    def encode_chat(
        self,
        prompt: Prompt,
        tools: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        prefill: str,
    ) -> list[int]:
        """Up to where the assistant's next message starts, or with a `prefill`, where it goes on."""
        template = self.tool_template if tools else self.template
        if template is None:
            problem = "the model has no chat template, so it takes plain text and no messages"
            raise Error("invalid_argument", problem)
        if unknown := [name for name in options if name not in template.options]:
            known = ", ".join(sorted(template.options)) or "none"
            raise Error("invalid_argument", f"the chat template has no option {unknown[0]!r}; it has {known}")
        messages, marker = _messages(prompt), secrets.token_hex(16)
        if prefill:
            # The template would close the message, so its text is cut at a marker.
            messages.append({"role": "assistant", "content": prefill + marker})
        variables = {"messages": messages, "tools": tools or None, "add_generation_prompt": not prefill}
        conversation = template.render({**options, **variables}, self._control.markup)
        # The template writes any BOS itself.
        return self._control.encode(conversation.before(marker) if prefill else conversation)

    def encode_text(self, text: str) -> list[int]:
        """This text is the whole input, so its author also writes its structure."""
        tokens, (before, after) = tokenize(self.tokenizer, text).ids, self._frame
        return [*([] if tokens[:1] == [self._bos] else before), *tokens, *after]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        return frame(self.tokenizer, self.settings)


def _template_sources(files: ModelFiles, settings: Mapping[str, Any]) -> dict[str, str]:
    saved: object = (
        files.text("chat_template.jinja")
        or settings.get("chat_template")
        or files.settings("chat_template.json").get("chat_template")
    )
    if saved is None:
        files.check_not_missed("chat_template.jinja")
        return {}
    named: dict[Any, Any] = {"default": saved}
    if isinstance(saved, list):
        named = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
        if "default" not in named:
            raise Error("invalid_model", f"none of the chat templates {list(named)} is named 'default'")
    sources = {name: named[name] for name in ("default", "tool_use") if named.get(name)}
    for source in sources.values():
        if not isinstance(source, str):
            raise Error("invalid_model", f"the chat template is a {type(source).__name__}, but must be text")
    return sources


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    is_list = isinstance(prompt, Sequence) and len(prompt) > 0
    if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in prompt):
        raise Error(
            "invalid_argument", "a prompt must be text, or a list of messages that each have a 'role'"
        )
    # A template would print a field that is None as that word.
    return [{key: value for key, value in message.items() if value is not None} for message in prompt]
