"""Tiny configurations of each architecture. Their weights are seeded, and record.py has their results."""

import functools
import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.python.byte_tokenizer import TEMPLATE, save_tokenizer

RECORDED = Path(__file__).with_name("recorded.jsonl")
PROMPT = [5, 17, 3, 42, 8, 29, 5, 17, 3, 60, 11, 34, 23]
NEW_TOKENS = 14

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOW = {"sliding_window": 5}
USED_WINDOW = WINDOW | {"use_sliding_window": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
TRAINED = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 0.5, "high_freq_factor": 2, **TRAINED}
YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [4, 0.3, 0.1, 0.02]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, **WINDOW}
DELTA_NET = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
MROPE = {"rope_type": "default", "rope_theta": 50, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
VISION = {"hidden_size": 8, "intermediate_size": 8}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
SIGLIP = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}


def text(model_type, *settings, **more):
    return functools.reduce(dict.__or__, settings, {"model_type": model_type, **SIZES}) | more


# A name that ends in "fused" is saved with transformers 5's own tensors, which hold all experts of a layer.
VARIANTS = {
    "llama": text("llama"),
    "llama_biases": text("llama", BIASES, rms_norm_eps=0.1, hidden_act="gelu", num_key_value_heads=None),
    "llama_tied": text("llama", tie_word_embeddings=True, head_dim=16, rope_theta=50.0, hidden_act="relu"),
    "llama_3": text("llama", rope_scaling=LLAMA3, rope_theta=100.0),
    "llama_linear": text("llama", rope_scaling={"type": "linear", "factor": 2.0}),
    "llama_dynamic": text("llama", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "llama_yarn": text(
        "llama", rope_parameters=YARN | {"rope_theta": 20, "mscale": 2.0, "mscale_all_dim": 0.5}
    ),
    "mistral": text("mistral", WINDOW, head_dim=16),
    "mistral_no_window": text("mistral", sliding_window=None),
    "mistral_mixed": text("mistral", WINDOW, head_dim=8, layer_types=[FULL, SLIDING]),
    "mixtral": text("mixtral", EXPERTS),
    "mixtral_fused": text("mixtral", EXPERTS, WINDOW, num_experts_per_tok=3),
    "qwen2": text("qwen2", WINDOW, rope_scaling=YARN | {"beta_fast": 2, "beta_slow": 0.1}),
    "qwen2_window": text("qwen2", USED_WINDOW, max_window_layers=1),
    "qwen3": text("qwen3", tie_word_embeddings=True),
    "qwen3_window": text("qwen3", USED_WINDOW, head_dim=8, attention_bias=True, layer_types=[SLIDING, FULL]),
    "qwen3_moe": text("qwen3_moe", QWEN_EXPERTS),
    "qwen3_moe_sparse": text(
        "qwen3_moe", QWEN_EXPERTS, USED_WINDOW, decoder_sparse_step=2, norm_topk_prob=True
    ),
    "qwen3_moe_fused": text("qwen3_moe", QWEN_EXPERTS, mlp_only_layers=[1], num_experts_per_tok=1),
    "qwen3_next": text("qwen3_next", DELTA_NET, SHARED, layer_types=[LINEAR, FULL]),
    "qwen3_next_fused": text(
        "qwen3_next",
        DELTA_NET,
        SHARED,
        layer_types=[FULL, LINEAR],
        linear_conv_kernel_dim=2,
        linear_num_value_heads=2,
        norm_topk_prob=False,
        attention_bias=True,
        partial_rotary_factor=0.5,
        hidden_act="gelu",
    ),
    "qwen3_5_text": text("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe_text": text("qwen3_5_moe_text", DELTA_NET, SHARED, rope_parameters=MROPE),
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": text("qwen3_5_text", DELTA_NET, attn_output_gate=True, tie_word_embeddings=True),
        "vision_config": QWEN_VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe_fused": {
        "model_type": "qwen3_5_moe",
        "text_config": text("qwen3_5_moe_text", DELTA_NET, SHARED, mtp_num_hidden_layers=1),
        "vision_config": QWEN_VISION,
    },
    "gemma2": text(
        "gemma2", GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=5.0, hidden_act="gelu"
    ),
    "gemma2_no_caps": text(
        "gemma2", GEMMA, attn_logit_softcapping=None, final_logit_softcapping=None, tie_word_embeddings=False
    ),
    "gemma3_text": text(
        "gemma3_text", GEMMA, sliding_window_pattern=2, rope_scaling=LINEAR_ROPE, rope_local_base_freq=30.0
    ),
    "gemma3_text_by_type": text(
        "gemma3_text",
        GEMMA,
        layer_types=[FULL, SLIDING],
        rope_parameters={FULL: LINEAR_ROPE | {"rope_theta": 90}, SLIDING: {"rope_type": "default"}},
        final_logit_softcapping=5.0,
        attn_logit_softcapping=2.0,
        tie_word_embeddings=False,
    ),
    "gemma3": {
        "model_type": "gemma3",
        "text_config": text("gemma3_text", GEMMA),
        "vision_config": SIGLIP | {"model_type": "siglip_vision_model"},
        "mm_tokens_per_image": 4,
    },
    "phi3": text("phi3", WINDOW, head_dim=16, partial_rotary_factor=0.75),
    "phi3_short": text("phi3", rope_scaling=LONGROPE, original_max_position_embeddings=32),
    # The sequence passes to the long factors while it is generated.
    "phi3_switch": text("phi3", rope_scaling=LONGROPE, original_max_position_embeddings=20),
    "phi3_long": text("phi3", rope_scaling=LONGROPE | {"type": "yarn"}, original_max_position_embeddings=8),
    "granite": text(
        "granite",
        BIASES,
        embedding_multiplier=3.0,
        residual_multiplier=0.5,
        attention_multiplier=0.25,
        logits_scaling=2.0,
    ),
    "granite_defaults": text("granite", tie_word_embeddings=True),
    "olmo2": text("olmo2", attention_bias=True),
    "smollm3": text("smollm3", BIASES, USED_WINDOW, no_rope_layer_interval=2),
    "smollm3_no_rope": text("smollm3", no_rope_layers=[0, 0], tie_word_embeddings=False),
    "lfm2": text("lfm2", full_attn_idxs=[1], block_ff_dim=80, block_multiple_of=32, block_use_swiglu=True),
    "lfm2_biases": text(
        "lfm2",
        layer_types=[FULL, "conv"],
        conv_bias=True,
        conv_L_cache=4,
        norm_eps=0.1,
        block_auto_adjust_ff_dim=False,
        tie_embedding=False,
    ),
    "gpt_oss": text("gpt_oss", EXPERTS, WINDOW, head_dim=16, rope_scaling=YARN | {"truncate": False}),
    "gpt_oss_limit": text(
        "gpt_oss",
        EXPERTS,
        WINDOW,
        head_dim=8,
        layer_types=[FULL, SLIDING],
        swiglu_limit=0.5,
        attention_bias=False,
        rope_parameters=YARN | {"attention_factor": 1.5},
    ),
}


@functools.cache
def recorded():
    """For each variant: transformers' tensors by shape, its greedy tokens, and some of its last logits."""
    return {entry["name"]: entry for entry in map(json.loads, RECORDED.read_text().splitlines())}


def seeded_weights(shapes, seed):
    """In bfloat16. Unlike newer generators, RandomState promises the same numbers in every release."""
    weights = {}
    for shape, names in shapes:
        for name in names:
            is_norm = "norm" in name.split(".")[-2:][0] and len(shape) == 1
            random = np.random.RandomState(zlib.crc32(name.encode(), seed))
            values = random.normal(0.7 * is_norm, 0.25, shape)
            # Releases of ml_dtypes differ in how they round float64.
            weights[name] = values.astype(np.float32).astype(ml_dtypes.bfloat16)
    return weights


def weights_of(name):
    return seeded_weights(recorded()[name]["shapes"], recorded()[name]["seed"])


def write_checkpoint(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: np.require(value, requirements="C") for name, value in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_variant(folder, name, **settings):
    return write_checkpoint(folder, VARIANTS[name] | settings, weights_of(name))


def write_chat_model(folder, seed=0, head_gain=1):
    """A Llama with the tokenizer of bytes, and a context of 256."""
    tables = ["lm_head.weight", "model.embed_tokens.weight"]
    weights = seeded_weights(recorded()["llama"]["shapes"], seed) | seeded_weights(
        [((256, 32), tables)], seed
    )
    weights["lm_head.weight"] = weights["lm_head.weight"].astype(np.float32) * head_gain
    write_checkpoint(folder, VARIANTS["llama"] | {"vocab_size": 256, "max_position_embeddings": 256}, weights)
    return save_tokenizer(folder, chat_template=TEMPLATE)
