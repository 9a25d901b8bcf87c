"""What transformers takes for a key that config.json leaves out, and the keys that change no logit."""

from __future__ import annotations

from typing import Any


def _sizes(vocabulary: int, width: int, mlp: int, layers: int, heads: int, positions: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
    }


_LLAMA = _sizes(32000, 4096, 11008, 32, 32, 2048)
_MISTRAL = _sizes(32000, 4096, 14336, 32, 32, 131072) | {"num_key_value_heads": 8}
_QWEN2 = _sizes(151936, 4096, 22016, 32, 32, 32768) | {"num_key_value_heads": 32, "sliding_window": 4096}
_DELTA_NET = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
_GEMMA = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}

DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL
    | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN2,
    "qwen3": _QWEN2 | {"head_dim": 128},
    "qwen3_moe": {
        **_sizes(151936, 2048, 6144, 24, 32, 32768),
        **{"num_key_value_heads": 4, "sliding_window": 4096},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    },
    "qwen3_next": {
        **_sizes(151936, 2048, 5632, 48, 16, 32768),
        **_DELTA_NET,
        **{"num_experts": 512, "num_experts_per_tok": 10},
    },
    "qwen3_5_text": _sizes(248320, 4096, 12288, 32, 16, 32768) | _DELTA_NET | {"num_key_value_heads": 4},
    "qwen3_5_moe_text": {
        **_sizes(248320, 2048, 5632, 40, 16, 32768),
        **_DELTA_NET,
        **{"num_experts": 256, "num_experts_per_tok": 8},
    },
    "gemma2": {
        **_sizes(256000, 2304, 9216, 26, 8, 8192),
        **_GEMMA,
        **{"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    },
    "gemma3_text": _sizes(262208, 2304, 9216, 26, 8, 131072) | _GEMMA | {"rope_theta": 1e6},
    "phi3": {
        **_sizes(32064, 3072, 8192, 32, 32, 4096),
        **{"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    },
    "olmo2": _LLAMA | {"vocab_size": 50304, "rms_norm_eps": 1e-5},
    "smollm3": {
        **_sizes(128256, 2048, 11008, 36, 16, 32768),
        **{"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    },
    "lfm2": {
        **_sizes(65536, 2560, 12288, 32, 32, 128000),
        **{"num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True},
        "block_ffn_dim_multiplier": 1,
    },
    "gpt_oss": {
        **_sizes(201088, 2880, 2880, 36, 64, 131072),
        **{"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "attention_bias": True},
        **{"rms_norm_eps": 1e-5, "rope_theta": 150000, "rope_parameters": _GPT_OSS_ROPE},
        **{"num_experts": 128, "num_experts_per_tok": 4},
    },
}

# Settings of which only one value is implemented.
FIXED = {
    "rope_interleaved": False,
    "use_mrope": False,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
}

HARMLESS = (
    # Where the checkpoint came from, and how other programs load it. Like transformers, tilefuse goes by
    # model_type, and leaves the code that auto_map names alone.
    *("_*", "*_version", "architectures", "auto_map", "model_name", "is_llama_config", "unsloth_*"),
    *("transformers.js_config", "dtype", "torch_dtype", "use_bfloat16", "torchscript", "tokenizer_class"),
    *("use_cache", "cache_implementation", "attn_implementation", "chunk_size_feed_forward", "is_decoder"),
    *("return_dict*", "output_attentions", "output_hidden_states", "output_router_logits", "output_scores"),
    # Training
    *("*_dropout", "*_pdrop", "initializer_range", "pretraining_tp", "gradient_checkpointing"),
    *("router_aux_loss_coef", "router_jitter_noise", "id2label", "label2id", "tf_legacy_loss"),
    # The choice of tokens
    *("*_token_id", "do_sample", "temperature", "top_k", "top_p", "typical_p", "*_penalty", "num_beam*"),
    *("min_length", "max_length", "max_sequence_length", "early_stopping", "*no_repeat_ngram_size"),
    *("num_return_sequences", "remove_invalid_values"),
)
