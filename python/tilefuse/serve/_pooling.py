"""How an encoder's outputs become one vector for each text, as sentence-transformers' files say."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefuse._error import Error
from tilefuse.text._files import ModelFiles

Vectors = NDArray[np.float32]

# Each takes the rows of one text's tokens. Several modes are joined in this order.
MODES: dict[str, Callable[[Vectors], Any]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.mean(axis=0),
    "mean_sqrt_len": lambda rows: rows.sum(axis=0) / np.sqrt(len(rows)),
    "weightedmean": lambda rows: np.average(rows, axis=0, weights=np.arange(1, len(rows) + 1)),
    "last": lambda rows: rows[-1],
}
_SAVED_NAMES = {"cls_token": "cls", "lasttoken": "last"}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    normalizes: bool = True
    max_tokens: int | None = None
    lowers_case: bool = False
    prompt: str = ""
    """It goes before each text."""
    unsupported: str | None = None
    """A part of the model's pooling that only its own graph can do."""

    def __call__(self, rows: Vectors) -> Vectors:
        return np.concatenate([MODES[mode](rows) for mode in self.modes], dtype=np.float32)


def read_pooling(files: ModelFiles) -> Pooling | None:
    """None if the model has no modules.json."""
    text = files.text("modules.json")
    if text is None:
        return None
    try:
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(text)}
        config = files.settings(f"{paths['Pooling']}/config.json") if "Pooling" in paths else {}
        modes = _modes(config)
        texts, general = map(
            files.settings, ["sentence_bert_config.json", "config_sentence_transformers.json"]
        )
        prompt = (
            general["prompts"][general["default_prompt_name"]] if general.get("default_prompt_name") else ""
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(
            "invalid_model", f"the pooling files of {files.name!r} are malformed: {error!r}"
        ) from error
    problems = [f"the module {name}" for name in paths if name not in ("Transformer", "Pooling", "Normalize")]
    problems += [f"the mode {mode}" for mode in modes if mode not in MODES] if modes else ["no mode"]
    if prompt and config.get("include_prompt") is False:
        problems.append("a prompt that is left out")
    return Pooling(
        modes,
        "Normalize" in paths,
        texts.get("max_seq_length"),
        bool(texts.get("do_lower_case")),
        prompt,
        ", ".join(problems) or None,
    )


def _modes(config: dict[str, Any]) -> tuple[str, ...]:
    def own_name(saved: str) -> str:
        name = saved.removeprefix("pooling_mode_").removesuffix("_tokens")
        return _SAVED_NAMES.get(name, name)

    if named := config.get("pooling_mode"):
        return tuple(map(own_name, [named] if isinstance(named, str) else named))
    chosen = [own_name(key) for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    return (*(mode for mode in MODES if mode in chosen), *(mode for mode in chosen if mode not in MODES))
