"""The configurations of the published models whose shapes get random weights."""

from __future__ import annotations

from typing import Any

CONFIGS: dict[str, dict[str, Any]] = {
    # A ninth of the layers and of the vocabulary, so that the head keeps its share of the work.
    "qwen3-4b": {
        "model_type": "qwen3",
        "num_hidden_layers": 4,
        "vocab_size": 16896,
        "hidden_size": 2560,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 9728,
        "tie_word_embeddings": True,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        # The peers' exporters need these.
        "architectures": ["Qwen3ForCausalLM"],
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    # Likewise a sixteenth.
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "vocab_size": 9472,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "num_hidden_layers": 16,
        "vocab_size": 65536,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "block_ff_dim": 6656,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "vocab_size": 248320,
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "intermediate_size": 3584,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
    },
}
