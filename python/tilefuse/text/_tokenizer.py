"""Loads tokenizer.json, and applies what the files beside it say."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, models, pre_tokenizers

from tilefuse._error import Error
from tilefuse.text._files import ModelFiles

_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_MOST_UNUSED_IDS = 1 << 16
_LONG_TEXT = 20_000


def tokenize(tokenizer: Tokenizer, text: str) -> Encoding:
    try:
        text.encode()
    except UnicodeError as error:
        raise Error("invalid_argument", f"the prompt is not valid Unicode: {error}") from error
    try:
        if len(text) > _LONG_TEXT:  # Only this form lets go of the GIL, but it starts a pool of threads.
            return tokenizer.encode_batch([text], add_special_tokens=False)[0]
        return tokenizer.encode(text, add_special_tokens=False)
    except Exception as error:  # It has no class of its own.
        raise Error("invalid_argument", f"the tokenizer fails on this prompt: {error}") from error


def read_settings(files: ModelFiles) -> dict[str, Any]:
    settings = files.settings("tokenizer_config.json")
    # As in transformers, the older file has the last word, but only beside settings as old as itself.
    if "added_tokens_decoder" in settings:
        return settings
    return {**settings, **files.settings("special_tokens_map.json")}


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as bos_token."""
    return {name: token.content for name, token in _special_tokens(settings) if name}


def load_tokenizer(files: ModelFiles, settings: Mapping[str, Any]) -> Tokenizer:
    text = files.tokenizer()
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:
        raise Error("invalid_model", f"{files.name!r} holds no valid tokenizer: {error}") from error
    # These may be left over from training.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    _set_prefix_space(tokenizer.pre_tokenizer, settings.get("add_prefix_space"))
    try:
        _add_tokens(tokenizer, files, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(
            "invalid_model", f"the added tokens of {files.name!r} are malformed: {error!r}"
        ) from error
    return tokenizer


def frame(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The tokens before and after a plain text. add_bos_token and add_eos_token overrule tokenizer.json."""
    text, placeholder = tokenize(tokenizer, ""), 2**32 - 1
    text.pad(1, pad_id=placeholder)
    framed = tokenizer.post_process(text).ids
    middle = framed.index(placeholder)
    before = _overruled(framed[:middle], tokenizer, settings, "bos_token")
    return before, _overruled(framed[middle + 1 :], tokenizer, settings, "eos_token")


def _overruled(side: list[int], tokenizer: Tokenizer, settings: Mapping[str, Any], name: str) -> list[int]:
    is_wanted, token = settings.get(f"add_{name}"), token_named(tokenizer, settings, name)
    if is_wanted is None:
        return side
    if not is_wanted:
        return [other for other in side if other != token]
    if token is None and not side:
        raise Error("invalid_model", f"add_{name} is set, but the tokenizer has no {name}")
    return side if token is None or token in side else [token, *side]


def token_named(tokenizer: Tokenizer, settings: Mapping[str, Any], name: str) -> int | None:
    text = named_tokens(settings).get(name)
    token: int | None = None if text is None else tokenizer.token_to_id(text)
    return token


def _set_prefix_space(pre_tokenizer: object, is_wanted: object) -> None:
    if is_wanted is None:
        return
    if isinstance(pre_tokenizer, pre_tokenizers.ByteLevel):
        pre_tokenizer.add_prefix_space = bool(is_wanted)
    elif isinstance(pre_tokenizer, pre_tokenizers.Metaspace) and not is_wanted:
        pre_tokenizer.prepend_scheme = "never"


def _added_token(saved: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    """A token is saved as its text, or as an object that holds it."""
    if isinstance(saved, str):
        return AddedToken(saved, **flags)
    return AddedToken(
        saved["content"], **{**{key: saved[key] for key in _TOKEN_FLAGS if key in saved}, **flags}
    )


def _special_tokens(settings: Mapping[str, Any]) -> list[tuple[str, AddedToken]]:
    """Each with its name, which is empty for those of a list."""
    saved = [(name, token) for name, token in settings.items() if name.endswith("_token")]
    for key in "additional_special_tokens", "extra_special_tokens":
        extra = settings.get(key) or []
        saved += extra.items() if isinstance(extra, dict) else [("", token) for token in extra]
    return [
        (name, _added_token(token, special=True)) for name, token in saved if isinstance(token, (str, dict))
    ]


def _add_tokens(tokenizer: Tokenizer, files: ModelFiles, settings: Mapping[str, Any]) -> None:
    special = {token.content: token for _, token in _special_tokens(settings)}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in settings:
        listed = {
            int(token): _added_token(saved) for token, saved in settings["added_tokens_decoder"].items()
        }
    else:
        older = files.settings("added_tokens.json").items()
        listed = {
            int(token): special.get(text, AddedToken(text)) for text, token in older if text not in known
        }
    _add_at_ids(tokenizer, listed, files.name)
    known.update(token.content for token in listed.values())
    # A token for which no file gives an id has no embedding either.
    tokenizer.add_tokens(
        [
            token
            for text, token in special.items()
            if text not in known and tokenizer.token_to_id(text) is not None
        ]
    )


def _add_at_ids(tokenizer: Tokenizer, listed: Mapping[int, AddedToken], source: str) -> None:
    # The library gives each new token the next id, so the ids that the list skips need tokens too.
    size, secret = tokenizer.get_vocab_size(), secrets.token_hex(16)
    end = min(max(listed, default=0), size + len(listed) + _MOST_UNUSED_IDS)
    fillers = {token: AddedToken(f"<{secret}{token}>", special=True) for token in range(size, end)}
    tokenizer.add_tokens([added for _, added in sorted({**fillers, **listed}.items())])
    for token, added in listed.items():
        if tokenizer.token_to_id(added.content) != token:
            problem = f"the settings of {source!r} give {added.content!r} the id {token}"
            raise Error("invalid_model", f"{problem}, which does not fit its tokenizer.json")
