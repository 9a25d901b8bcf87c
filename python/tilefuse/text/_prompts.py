"""How a model wants its prompts, and how it ends its replies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from tilefuse._error import Error
from tilefuse.text._files import ModelFiles
from tilefuse.text._template import ChatTemplate

if TYPE_CHECKING:
    from typing_extensions import TypeAlias

    Prompt: TypeAlias = "str | Sequence[Mapping[str, Any]]"


class PromptFormat:
    def __init__(self, files: ModelFiles) -> None:
        self._name = files.name
        self.tokenizer = _load_tokenizer(files)
        settings = files.settings("tokenizer_config.json")
        # As in transformers, the older file has the last word, but only beside settings as old as itself.
        older = {} if "added_tokens_decoder" in settings else files.settings("special_tokens_map.json")
        special = _special_tokens(settings, older)
        source = files.text("chat_template.jinja") or _default_template(settings.get("chat_template"))
        self.template = ChatTemplate(source, special) if source else None
        self._bos, eos = (
            self.tokenizer.token_to_id(special[role]) if role in special else None
            for role in ("bos_token", "eos_token")
        )
        self.stop_tokens = _end_tokens(files) + ([] if eos is None else [eos])

    def encode(self, prompt: Prompt) -> list[int]:
        if self.template:
            # The template writes any BOS itself.
            return self._tokenize(self.template.render(_messages(prompt)), add_special_tokens=False)
        if not isinstance(prompt, str):
            problem = f"{self._name!r} has no chat template, so it takes plain text and no messages"
            raise Error("invalid_argument", problem)
        tokens = self._tokenize(prompt, add_special_tokens=False)
        return tokens if tokens[:1] == [self._bos] else self._tokenize(prompt, add_special_tokens=True)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise Error("invalid_argument", f"the prompt is not valid Unicode: {error}") from error
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def _load_tokenizer(files: ModelFiles) -> Tokenizer:
    text = files.tokenizer()
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # It has no class of its own.
        raise Error("invalid_model", f"{files.name!r} holds no valid tokenizer: {error}") from error
    # These may be left over from training.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(*settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as bos_token. Each is saved as its text, or as an object that holds it."""
    texts = [
        (role, token.get("content") if isinstance(token, dict) else token)
        for file in settings
        for role, token in file.items()
        if role.endswith("_token")
    ]
    return {role: text for role, text in texts if isinstance(text, str)}


def _default_template(saved: object) -> str | None:
    if isinstance(saved, list):
        named = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
        if "default" not in named:
            raise Error("invalid_model", f"none of the chat templates {list(named)} is named 'default'")
        saved = named["default"]
    if saved is not None and not isinstance(saved, str):
        raise Error("invalid_model", f"the chat template is a {type(saved).__name__}, but must be text")
    return saved


def _end_tokens(files: ModelFiles) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        saved = files.settings(name).get("eos_token_id")
        if saved is None:
            continue
        tokens = saved if isinstance(saved, list) else [saved]
        if not all(isinstance(token, int) for token in tokens):
            problem = f"eos_token_id in {name} of {files.name!r} is {saved!r}, but must be token numbers"
            raise Error("invalid_model", problem)
        return tokens
    return []


def _messages(prompt: Prompt) -> Sequence[Mapping[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    is_list = isinstance(prompt, Sequence) and len(prompt) > 0
    if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in prompt):
        raise Error(
            "invalid_argument", "a prompt must be text, or a list of messages that each have a 'role'"
        )
    return prompt
