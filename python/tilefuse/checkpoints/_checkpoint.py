"""A checkpoint's configuration and tensors. Each is used, known not to change the logits, or refused."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path

import numpy as np

from tilefuse._repository import Repository
from tilefuse.checkpoints._architectures import ARCHITECTURES, MULTIMODAL
from tilefuse.checkpoints._defaults import DEFAULTS, FIXED, HARMLESS
from tilefuse.checkpoints._quantization import read_quantization
from tilefuse.checkpoints._safetensors import Array, Tensor, read_tensors
from tilefuse.checkpoints._settings import Settings, invalid

# The parts for images and for drafts, and rotary frequencies, which transformers also computes anew.
_UNUSED = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|mtp)\.|.*\.inv_freq$")
# The scales of activations and of the cache, which stay in floats here.
_ACTIVATION_SCALES = re.compile(r".*\.(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)$")


def _text_settings(config: Settings) -> Settings:
    """Of a model that also takes images."""
    text = config.section("text_config")
    for key in "tie_word_embeddings", "quantization_config":
        text.override(key, config.take(key))
    text.ignore("model_type")
    config.ignore(*HARMLESS, "vision_config", "*_token_index", "mm_tokens_per_image", "language_model_only")
    config.ignore("hidden_size")  # Trainers copy it here.
    config.require(**FIXED)
    config.refuse_unread()
    return text


class Checkpoint:
    """Reads config.json at once, and fetches the weights when they are first needed."""

    def __init__(self, source: str | os.PathLike[str], *, revision: str | None = None) -> None:
        """`source` is a folder or a name on the hub, where `revision` is a branch, tag or commit."""
        self.repository = Repository(source, revision)
        config = Settings.load(self.repository.require("config.json"))
        if "model_type" not in config:
            raise config.refusal("model_type", "the name of an architecture")
        if config.take("model_type") == "ministral":  # What transformers calls a Mistral with layer_types.
            config.override("model_type", "mistral")
        model_type = config.choice("model_type", [*ARCHITECTURES, *MULTIMODAL])
        if model_type in MULTIMODAL and "text_config" in config:
            config = _text_settings(config)
        model_type = MULTIMODAL.get(model_type, model_type)
        config.add_defaults(**DEFAULTS[model_type])
        self.decoder = ARCHITECTURES[model_type](config)
        self.quantization = read_quantization(config)
        config.require(**FIXED)
        config.ignore(*HARMLESS)
        config.refuse_unread()

    @property
    def folder(self) -> Path:
        """Where its files lie."""
        return self.repository.folder

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By the names that they have in a model for text alone."""
        tensors: dict[str, Tensor] = {}
        for tensor in read_tensors(self.repository):
            name = tensor.name.replace("language_model.", "").replace(".block_sparse_moe.", ".mlp.")
            if name in tensors:
                raise invalid(f"it holds {name!r} twice")
            if not _UNUSED.match(name) and not (self.quantization and _ACTIVATION_SCALES.match(name)):
                tensors[name] = tensor
        return tensors

    def __getitem__(self, name: str) -> Array:
        """A copy of a tensor, in float32."""
        return self.tensors[name].read().astype(np.float32, copy=False)
