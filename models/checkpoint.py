"""Reads the configuration and the weights of a Llama-family checkpoint, as Hugging Face stores them."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (It teaches NumPy bfloat16, which most checkpoints hold.)
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

from models.fetch import fetch_file

Array = NDArray[Any]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
WEIGHT_FILES = "model*.safetensors"


class UnsupportedCheckpointError(Exception):
    pass


def refuse_unsupported(config: dict[str, Any], rope: dict[str, Any]) -> None:
    settings: dict[str, tuple[object, list[object]]] = {
        "model_type": (config.get("model_type"), ["llama", "mistral", "qwen2"]),
        "hidden_act": (config.get("hidden_act", "silu"), ["silu"]),
        "rope_type": (rope.get("rope_type", rope.get("type", "default")), ["default"]),
        "use_sliding_window": (config.get("use_sliding_window", False), [False]),
    }
    for name, (value, supported) in settings.items():
        if value not in supported:
            raise UnsupportedCheckpointError(f"its {name} is {value!r}, and must be one of {supported}")


class Checkpoint:
    def __init__(self, repository: str) -> None:
        """`repository` is a name on Hugging Face, or a folder."""
        self._repository = repository
        self._folder = Path(repository) if Path(repository).is_dir() else None
        path = self._folder / "config.json" if self._folder else fetch_file(repository, "config.json")
        config = json.loads(path.read_text())
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        refuse_unsupported(config, rope)
        self.layers: int = config["num_hidden_layers"]
        self.width: int = config["hidden_size"]
        self.mlp_width: int = config["intermediate_size"]
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.head_size: int = config.get("head_dim") or self.width // self.heads
        self.vocabulary: int = config["vocab_size"]
        self.positions: int = config["max_position_embeddings"]
        self.window: int | None = config.get("sliding_window") if config["model_type"] == "mistral" else None
        self.epsilon = float(config["rms_norm_eps"])
        self.rope_base = float(rope.get("rope_theta", config.get("rope_theta", 10000)))
        self.is_tied: bool = config.get("tie_word_embeddings", False)

    @cached_property
    def _weights(self) -> dict[str, Array]:
        folder = self._folder or Path(snapshot_download(self._repository, allow_patterns=WEIGHT_FILES))
        files = folder.glob(WEIGHT_FILES)
        return {name: weight for file in files for name, weight in load_file(file).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Array:
        """In float32. A matrix has a row for each of its outputs."""
        if name not in self:
            raise UnsupportedCheckpointError(f"it has no safetensors file with {name}")
        return self._weights[name].astype(np.float32, copy=False)
