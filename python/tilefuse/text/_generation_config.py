"""What generation_config.json says about choosing tokens, and about stopping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from tilefuse._error import Error
from tilefuse.text._files import ModelFiles

_NAME = "generation_config.json"

# Settings that are implemented, or that change no token. Lengths are the caller's to limit.
_ACCEPTED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("_*", "*_version", "max_length", "max_new_tokens", "use_cache", "cache_*", "output_*", "return_*"),
    *("*assistant*", "length_penalty", "early_stopping"),  # For draft models and for beams.
)
# Settings that are off at 1, where the others are off at 0, false or null.
_FACTORS = "num_beams", "num_beam_groups", "num_return_sequences", "*repetition_penalty", "typical_p"


def end_tokens(files: ModelFiles) -> list[int]:
    return _tokens(files, "eos_token_id")


def start_tokens(files: ModelFiles) -> list[int]:
    """The decoder's prompt, where an encoder takes the text."""
    start = _tokens(files, "decoder_start_token_id") or _tokens(files, "bos_token_id")
    if not start:
        raise Error("invalid_model", f"{files.name!r} has no decoder_start_token_id in its configuration")
    return start + _tokens(files, "forced_bos_token_id")


def _tokens(files: ModelFiles, key: str) -> list[int]:
    config = files.settings("config.json")
    nested = config.get("text_config")
    sources = [(_NAME, files.settings(_NAME)), ("config.json", config), ("config.json", nested)]
    for name, settings in sources:
        saved = settings.get(key) if isinstance(settings, dict) else None
        if saved is None:
            continue
        tokens = saved if isinstance(saved, list) else [saved]
        if not all(type(token) is int for token in tokens):
            problem = f"{key} in {name} of {files.name!r} is {saved!r}, but must be token numbers"
            raise Error("invalid_model", problem)
        return tokens
    return []


class SamplingDefaults:
    def __init__(self, files: ModelFiles, has_encoder: bool) -> None:
        self._source = f"{_NAME} of {files.name!r}"
        self._settings = files.settings(_NAME)
        if has_encoder:
            self._settings.pop("forced_bos_token_id", None)  # It is among the start tokens.

    def fill(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A caller who gives a temperature chooses how to sample. Otherwise the model does."""
        given, settings = {key: value for key, value in options.items() if value is not None}, self._settings
        if "temperature" in given:
            return given
        if unknown := [f"{key}={value!r}" for key, value in _unimplemented(settings).items()]:
            problem = f"{self._source} sets {', '.join(unknown)}, which is not implemented"
            raise Error("unsupported", f"{problem}; to do without, give a temperature, such as 0")
        defaults = {"repetition_penalty": settings.get("repetition_penalty")}
        if settings.get("do_sample"):
            # As in transformers, a null turns a setting off, and top_k is 50 where it is left out.
            temperature = settings.get("temperature")
            defaults["temperature"] = 1.0 if temperature is None else temperature
            defaults |= {key: settings.get(key) for key in ("top_p", "min_p")}
            defaults["top_k"] = settings.get("top_k", 50)
        if suppressed := settings.get("suppress_tokens"):
            given["logit_bias"] = {**given.get("logit_bias", {}), **dict.fromkeys(suppressed, -math.inf)}
        return {key: value for key, value in defaults.items() if value is not None} | given


def _unimplemented(settings: Mapping[str, Any]) -> dict[str, Any]:
    def is_off(key: str, value: object) -> bool:
        if any(fnmatchcase(key, pattern) for pattern in _FACTORS):
            return value in (None, 1)
        return value is None or not (value or key.endswith("_token_id"))

    return {
        key: value
        for key, value in settings.items()
        if not is_off(key, value) and not any(fnmatchcase(key, pattern) for pattern in _ACCEPTED)
    }
