"""How a model wants its prompts, and how it ends its replies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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
        self._name = files.name
        settings = read_settings(files)
        self.tokenizer = load_tokenizer(files, settings)
        files.check_not_missed("tokenizer_config.json")
        self._bos, eos = (token_named(self.tokenizer, settings, name) for name in ("bos_token", "eos_token"))
        self.stop_tokens = end_tokens(files) + ([] if eos is None else [eos])
        source = _template_source(files, settings)
        self.template = ChatTemplate(source, named_tokens(settings)) if source else None
        if self.template:
            self._control = ControlTokens(self.tokenizer, self.stop_tokens, self.template.own_text)
        else:
            self._before, self._after = frame(self.tokenizer, settings)
            self.tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))

    def encode(self, prompt: Prompt) -> list[int]:
        if self.template:
            # The template writes any BOS itself.
            return self._control.encode(self.template.render(_messages(prompt), self._control.markup))
        if not isinstance(prompt, str):
            problem = f"{self._name!r} has no chat template, so it takes plain text and no messages"
            raise Error("invalid_argument", problem)
        # This text is the whole input, so its author also writes its structure.
        tokens = tokenize(self.tokenizer, prompt).ids
        return [*([] if tokens[:1] == [self._bos] else self._before), *tokens, *self._after]


def _template_source(files: ModelFiles, settings: Mapping[str, Any]) -> str | None:
    saved: object = (
        files.text("chat_template.jinja")
        or settings.get("chat_template")
        or files.settings("chat_template.json").get("chat_template")
    )
    if isinstance(saved, list):
        named = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
        if "default" not in named:
            raise Error("invalid_model", f"none of the chat templates {list(named)} is named 'default'")
        saved = named["default"]
    if saved is None:
        files.check_not_missed("chat_template.jinja")
    elif not isinstance(saved, str):
        raise Error("invalid_model", f"the chat template is a {type(saved).__name__}, but must be text")
    return saved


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
