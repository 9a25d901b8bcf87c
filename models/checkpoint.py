"""Reads the configuration and the weights of a Llama-family checkpoint, as Hugging Face stores them.

Every setting and every tensor is either used, known not to change the logits, or refused.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (It teaches NumPy bfloat16, which most checkpoints hold.)
import numpy as np
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from models.fetch import fetch_file
from models.settings import Settings, UnsupportedCheckpointError

__all__ = ["EMBEDDING", "HEAD", "Array", "Checkpoint", "UnsupportedCheckpointError"]

Array = NDArray[Any]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
WEIGHTS, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
FLOAT_TYPES = "F16", "BF16", "F32", "F64"

# What transformers takes for a key that config.json leaves out. A null is not left out: it means no window,
# or as many heads of keys as of queries.
COMMON_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
DEFAULTS = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
    },
}

# Settings of which only these values are implemented.
FIXED: dict[str, list[object]] = {
    "hidden_act": ["silu", "swish"],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "use_mrope": [False],
    "use_sliding_window": [False],
    "is_causal": [True],
    "is_encoder_decoder": [False],
    "add_cross_attention": [False],
    "pruned_heads": [{}],
}

# Settings that leave the logits as they are.
HARMLESS = (
    # Where the checkpoint came from, and how other programs load it
    *("_*", "*_version", "architectures", "is_llama_config", "transformers.js_config", "unsloth_*"),
    *("dtype", "torch_dtype", "use_cache", "return_dict", "output_*s", "torchscript", "tokenizer_class"),
    # Training
    *("*_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing", "id2label", "label2id"),
    # The choice of tokens
    *("*_token_id", "do_sample", "temperature", "top_k", "top_p", "max_length", "max_sequence_length"),
)


class Checkpoint:
    def __init__(self, repository: str) -> None:
        """`repository` is a name on Hugging Face, or a folder."""
        self._repository = repository
        self._folder = Path(repository) if Path(repository).is_dir() else None
        self._files: dict[str, Any] = {}
        path = self._folder / "config.json" if self._folder else fetch_file(repository, "config.json")
        config = Settings.load(path)
        family = config.take("model_type")
        if family not in list(DEFAULTS):
            raise UnsupportedCheckpointError(
                f"its model_type is {family!r}, but must be one of {[*DEFAULTS]}"
            )
        config.add_defaults({**COMMON_DEFAULTS, **DEFAULTS[family]})
        self.layers = config.size("num_hidden_layers")
        self.width = config.size("hidden_size")
        self.mlp_width = config.size("intermediate_size")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.width // self.heads)
        self.vocabulary = config.size("vocab_size")
        self.positions = config.size("max_position_embeddings")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.is_tied: bool = config.choice("tie_word_embeddings", [False, True])
        self.rope_base = read_rope_base(config)
        self.window = read_window(config, family, self.layers)
        self._biased = read_biased_layers(config, family)
        for key, supported in FIXED.items():
            config.choice(key, supported)
        config.refuse_unread(HARMLESS)

    def _find(self, name: str) -> Path | None:
        """By name, since a mirror of the hub may serve a repository's files and not list them."""
        if self._folder:
            return self._folder / name if (self._folder / name).exists() else None
        try:
            return fetch_file(self._repository, name)
        except EntryNotFoundError:
            return None

    def open_weights(self) -> None:
        """Fetches them, and checks that they are just the tensors that the configuration calls for."""
        if self._files:
            return
        files = open_tensors(self._find)
        shapes = self._shapes()
        if self.is_tied and HEAD not in files:
            del shapes[HEAD]
        # Older checkpoints hold the rotary frequencies, which transformers also computes anew.
        check_tensors({name: file for name, file in files.items() if not name.endswith(".inv_freq")}, shapes)
        if self.is_tied and HEAD in files:
            head, embedding = (files[name].get_tensor(name) for name in (HEAD, EMBEDDING))
            if not np.array_equal(head, embedding):
                raise UnsupportedCheckpointError(f"it sets tie_word_embeddings, but its {HEAD} differs")
        self._files = files

    def __contains__(self, name: str) -> bool:
        self.open_weights()
        return name in self._files

    def __getitem__(self, name: str) -> Array:
        """In float32. A matrix has a row for each of its outputs."""
        self.open_weights()
        weight: Array = self._files[name].get_tensor(name)
        return weight.astype(np.float32, copy=False)

    def _shapes(self) -> dict[str, list[int]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        weights = {
            "input_layernorm": [self.width],
            "self_attn.q_proj": [queries, self.width],
            "self_attn.k_proj": [keys, self.width],
            "self_attn.v_proj": [keys, self.width],
            "self_attn.o_proj": [self.width, queries],
            "post_attention_layernorm": [self.width],
            "mlp.gate_proj": [self.mlp_width, self.width],
            "mlp.up_proj": [self.mlp_width, self.width],
            "mlp.down_proj": [self.width, self.mlp_width],
        }
        table = [self.vocabulary, self.width]
        shapes = {EMBEDDING: table, HEAD: table, "model.norm.weight": [self.width]}
        for layer in range(self.layers):
            for name, shape in weights.items():
                shapes[f"model.layers.{layer}.{name}.weight"] = shape
                if name in self._biased:
                    shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
        return shapes


def read_rope_base(config: Settings) -> float:
    base = config.number("rope_theta", 10000)
    for key in "rope_parameters", "rope_scaling":
        rope = Settings(key, config.take(key, {}))
        for name in "rope_type", "type":
            rope.choice(name, ["default"])
        rope.choice("partial_rotary_factor", [1])
        base = rope.number("rope_theta", base)
        rope.refuse_unread()
    return base


def read_window(config: Settings, family: str, layers: int) -> int | None:
    window = config.optional_size("sliding_window") if family == "mistral" else None
    if family == "qwen2":  # These count only with use_sliding_window.
        config.take("sliding_window")
        config.take("max_window_layers")
    config.choice("layer_types", [["sliding_attention" if window else "full_attention"] * layers])
    return window


def read_biased_layers(config: Settings, family: str) -> list[str]:
    attention = [f"self_attn.{part}_proj" for part in "qkvo"]
    mlp = [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    biased = attention[:3] if family == "qwen2" else []
    for key, names in ("attention_bias", attention), ("mlp_bias", mlp):
        if config.choice(key, [False, True] if family == "llama" else [False]):
            biased += names
    return biased


def open_tensors(find: Callable[[str], Path | None]) -> dict[str, Any]:
    """The open file of each tensor. As in transformers, shards count only where there is no single file."""
    if find(ADAPTER):
        raise UnsupportedCheckpointError(f"it has an adapter, {ADAPTER}, which must be merged first")
    if find(WEIGHTS):
        names = {WEIGHTS}
    elif index := find(INDEX):
        names = set(Settings.load(index).take("weight_map", {}).values())
    else:
        raise UnsupportedCheckpointError(f"it has neither {WEIGHTS} nor {INDEX}")
    files: dict[str, Any] = {}
    for name in sorted(names):
        if Path(name).name != name:
            raise UnsupportedCheckpointError(f"its shard {name!r} is not beside {INDEX}")
        if not (path := find(name)):
            raise UnsupportedCheckpointError(f"its shard {name!r} is missing")
        try:
            file: Any = safe_open(path, "numpy")
        except SafetensorError as error:
            raise UnsupportedCheckpointError(f"its {name} is damaged: {error}") from error
        if repeated := files.keys() & file.keys():
            raise UnsupportedCheckpointError(f"two of its shards hold {min(repeated)}")
        files.update(dict.fromkeys(file.keys(), file))
    return files


def check_tensors(files: dict[str, Any], shapes: dict[str, list[int]]) -> None:
    if unused := files.keys() - shapes.keys():
        raise UnsupportedCheckpointError(f"it holds {min(unused)}, which its config.json has no use for")
    for name, shape in shapes.items():
        if name not in files:
            raise UnsupportedCheckpointError(f"it has no tensor {name}")
        tensor = files[name].get_slice(name)
        if tensor.get_dtype() not in FLOAT_TYPES:
            raise UnsupportedCheckpointError(f"its {name} is {tensor.get_dtype()}, not one of {FLOAT_TYPES}")
        if tensor.get_shape() != shape:
            raise UnsupportedCheckpointError(
                f"its {name} has the shape {tensor.get_shape()}, but its config.json calls for {shape}"
            )
