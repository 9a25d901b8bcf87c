"""What generation_config.json says about choosing tokens, and about stopping."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from tilefuse._error import Error
from tilefuse._generator import RequestOptions
from tilefuse.text._files import ModelFiles

_NAME = "generation_config.json"

# Settings that are implemented, or that change no token. Lengths are the caller's to limit.
_ACCEPTED = (
    *("do_sample", "temperature", "top_k", "top_p", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("_*", "*_version", "max_length", "max_new_tokens", "use_cache", "cache_*", "output_*", "return_*"),
    *("*assistant*", "length_penalty", "early_stopping"),  # For draft models and for beams.
)
# Settings that are off at 1, where the others are off at 0, false or null.
_FACTORS = "num_beams", "num_beam_groups", "num_return_sequences", "*repetition_penalty", "typical_p"


def end_tokens(files: ModelFiles) -> list[int]:
    config = files.settings("config.json")
    nested = config.get("text_config")
    sources = [(_NAME, files.settings(_NAME)), ("config.json", config), ("config.json", nested)]
    for name, settings in sources:
        saved = settings.get("eos_token_id") if isinstance(settings, dict) else None
        if saved is None:
            continue
        tokens = saved if isinstance(saved, list) else [saved]
        if not all(type(token) is int for token in tokens):
            problem = f"eos_token_id in {name} of {files.name!r} is {saved!r}, but must be token numbers"
            raise Error("invalid_model", problem)
        return tokens
    return []


class SamplingDefaults:
    def __init__(self, files: ModelFiles) -> None:
        self._source = f"{_NAME} of {files.name!r}"
        self._settings = files.settings(_NAME)

    def fill(self, options: RequestOptions) -> RequestOptions:
        """A caller who gives a temperature chooses how to sample. Otherwise the model does."""
        if options.get("temperature") is not None:
            return options
        if unknown := [f"{key}={value!r}" for key, value in _unimplemented(self._settings).items()]:
            problem = f"{self._source} sets {', '.join(unknown)}, which is not implemented"
            raise Error("unsupported", f"{problem}; to do without, give a temperature, such as 0")
        filled = options.copy()
        if self._settings.get("do_sample"):
            # As in transformers, a null turns a setting off, and top_k is 50 where it is left out.
            temperature = self._settings.get("temperature")
            filled["temperature"] = 1.0 if temperature is None else temperature
            if options.get("top_k") is None:
                filled["top_k"] = self._settings.get("top_k", 50)
            if options.get("top_p") is None:
                filled["top_p"] = self._settings.get("top_p", 1.0)
        return filled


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
