"""Each model_type, as a function from its settings to its blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from tilefuse.checkpoints._blocks import (
    Attention,
    Decoder,
    Experts,
    FeedForward,
    GatedDeltaNet,
    Layer,
    Mixer,
    Mlp,
    Norms,
    Projections,
    ShortConvolution,
)
from tilefuse.checkpoints._graph import ACTIVATIONS
from tilefuse.checkpoints._rotary import read_rotary, rope_settings
from tilefuse.checkpoints._settings import Settings

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
QK_NORMS = "q_norm", "k_norm"
NUMBERED = Projections("w1", "w3", "w2")
MOST_LAYERS, MOST_EXPERTS, LARGEST_HEAD = 4096, 65536, 65536


def layer_numbers(config: Settings) -> range:
    return range(config.size("num_hidden_layers", most=MOST_LAYERS))


def read_attention(
    config: Settings, rope: Settings | None = None, *, may_be_partial: bool = False, **more: Any
) -> Attention:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"a divisor of the {heads} heads")
    size = config.size("head_dim", config.size("hidden_size") // heads, most=LARGEST_HEAD)
    rotary = read_rotary(config, rope or rope_settings(config), size, may_be_partial=may_be_partial)
    return replace(Attention(heads, kv_heads, size, size**-0.5, rotary), **more)


def read_bias(config: Settings) -> dict[str, Any]:
    return dict.fromkeys(["has_qkv_bias", "has_output_bias"], config.flag("attention_bias"))


def read_mlp(config: Settings, width: str = "intermediate_size", key: str = "hidden_act", **more: Any) -> Mlp:
    return Mlp(config.size(width), config.choice(key, list(ACTIVATIONS)), **more)


def read_experts(config: Settings, expert: Mlp, **more: Any) -> Experts:
    config.override("num_experts", config.take("num_local_experts"))
    count = config.size("num_experts", most=MOST_EXPERTS)
    return Experts(count, config.size("num_experts_per_tok", most=count), expert, **more)


def by_layer_type(config: Settings, mixers: dict[str, Mixer], default: Iterable[str]) -> list[Mixer]:
    types, count = config.take("layer_types", list(default)), len(layer_numbers(config))
    if not isinstance(types, list) or len(types) != count or any(name not in list(mixers) for name in types):
        raise config.refusal("layer_types", f"a list of {count} of {' and '.join(mixers)}")
    return [mixers[name] for name in types]


def full_at_intervals(config: Settings, interval: int, other: str) -> list[str]:
    return [other if (number + 1) % interval else FULL for number in layer_numbers(config)]


def with_windows(
    config: Settings, attention: Attention, window: int | None, slides: Callable[[int], bool] | None = None
) -> list[Mixer]:
    """`slides` says which layers have the window, unless layer_types does. Without it, all must have it."""
    if slides is None:
        config.require(layer_types=[SLIDING if window else FULL for _ in layer_numbers(config)])
    mixers: dict[str, Mixer] = {FULL: attention}
    if window:
        mixers[SLIDING] = replace(attention, window=window)
    types = (
        SLIDING if window and (not slides or slides(number)) else FULL for number in layer_numbers(config)
    )
    return by_layer_type(config, mixers, types)


def window_if_used(config: Settings) -> int | None:
    config.ignore("sliding_window", "max_window_layers")
    return config.optional_size("sliding_window") if config.flag("use_sliding_window") else None


def decoder(
    config: Settings, mixers: Sequence[Mixer], feed_forwards: Iterable[FeedForward], **more: Any
) -> Decoder:
    rotaries = [mixer.rotary for mixer in mixers if isinstance(mixer, Attention) and mixer.rotary]
    return Decoder(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        positions=min((one.positions for one in rotaries), default=config.size("max_position_embeddings")),
        layers=list(map(Layer, mixers, feed_forwards)),
        is_tied=config.flag("tie_word_embeddings"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        **more,
    )


def llama(config: Settings, **attention: Any) -> Decoder:
    mixers = with_windows(config, read_attention(config, **read_bias(config), **attention), None)
    return decoder(config, mixers, repeat(read_mlp(config, has_bias=config.flag("mlp_bias"))))


def granite(config: Settings) -> Decoder:
    return replace(
        llama(config, scale=config.number("attention_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def olmo2(config: Settings) -> Decoder:
    config.require(mlp_bias=False)
    norms = Norms(None, "post_attention_layernorm"), Norms(None, "post_feedforward_layernorm")
    return replace(llama(config, norms=QK_NORMS, norms_span_heads=True), norms=norms)


def mistral(config: Settings) -> Decoder:
    config.require(attention_bias=False, mlp_bias=False)
    mixers = with_windows(
        config, read_attention(config), config.optional_size("sliding_window"), lambda _: True
    )
    return decoder(config, mixers, repeat(read_mlp(config)))


def mixtral(config: Settings) -> Decoder:
    config.require(attention_bias=False)
    mixers = with_windows(config, read_attention(config), config.optional_size("sliding_window"))
    return decoder(config, mixers, repeat(read_experts(config, read_mlp(config, projections=NUMBERED))))


def phi3(config: Settings) -> Decoder:
    config.require(attention_bias=False, mlp_bias=False, lm_head_bias=False)
    config.require(full_attn_mod=1, interpolate_factor=1)
    rope = rope_settings(config)
    if rope.take("rope_type", rope.take("type")) == "yarn":  # The first checkpoints call LongRoPE so.
        rope.override("rope_type", "longrope")
    attention = read_attention(config, rope, may_be_partial=True, is_fused=True)
    mixers = with_windows(config, attention, config.optional_size("sliding_window"))
    return decoder(config, mixers, repeat(read_mlp(config, is_fused=True)))


def smollm3(config: Settings) -> Decoder:
    numbers, interval = layer_numbers(config), config.size("no_rope_layer_interval", 4)
    rotates = config.integers("no_rope_layers", ((number + 1) % interval for number in numbers))
    if len(rotates) < len(numbers):
        raise config.refusal("no_rope_layers", f"a list of {len(numbers)} flags")
    attention = read_attention(config, **read_bias(config))
    mixers = with_windows(config, attention, window_if_used(config), lambda number: not rotates[number])
    mixers = [
        replace(mixer, rotary=None) if isinstance(mixer, Attention) and not is_rotated else mixer
        for mixer, is_rotated in zip(mixers, rotates)
    ]
    return decoder(config, mixers, repeat(read_mlp(config, has_bias=config.flag("mlp_bias"))))


def dense_qwen(config: Settings, attention: Attention) -> Decoder:
    window = window_if_used(config)
    first = config.size("max_window_layers", 28, least=0) if window else 0
    mixers = with_windows(config, attention, window, lambda number: number >= first)
    return decoder(config, mixers, repeat(read_mlp(config)))


def qwen2(config: Settings) -> Decoder:
    config.ignore("attention_bias")  # transformers gives Qwen2 its biases whatever this says.
    return dense_qwen(config, read_attention(config, has_qkv_bias=True))


def qwen3(config: Settings) -> Decoder:
    return dense_qwen(config, read_attention(config, norms=QK_NORMS, **read_bias(config)))


def qwen_experts(config: Settings, shared: Mlp | None = None) -> list[FeedForward]:
    mlp, expert = read_mlp(config), read_mlp(config, "moe_intermediate_size")
    experts = read_experts(config, expert, is_normalized=config.flag("norm_topk_prob"), shared=shared)
    dense, step = config.integers("mlp_only_layers"), config.size("decoder_sparse_step", 1)
    return [mlp if number in dense or (number + 1) % step else experts for number in layer_numbers(config)]


def qwen3_moe(config: Settings) -> Decoder:
    attention = read_attention(config, norms=QK_NORMS, **read_bias(config))
    return decoder(config, with_windows(config, attention, window_if_used(config)), qwen_experts(config))


def hybrid_qwen(config: Settings, feed_forwards: Iterable[FeedForward], *, is_fused: bool) -> Decoder:
    config.require(attn_output_gate=True, use_sliding_window=False)
    config.choice("output_gate_type", ["silu", "swish"])
    # The layers that predict further tokens only serve as drafts.
    config.ignore("mtp_*", "num_nextn_predict_layers", "mamba_ssm_dtype")
    rope = rope_settings(config)
    rope.ignore("mrope_*")  # For text, the three axes of a position are equal.
    attention = read_attention(
        config, rope, may_be_partial=True, is_gated=True, norms=QK_NORMS, **read_bias(config)
    )
    delta_net = GatedDeltaNet(
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_size=config.size("linear_key_head_dim", 128),
        value_size=config.size("linear_value_head_dim", 128),
        taps=config.size("linear_conv_kernel_dim", 4),
        activation=config.choice("hidden_act", list(ACTIVATIONS)),
        is_fused=is_fused,
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise config.refusal("linear_num_value_heads", "a multiple of linear_num_key_heads")
    types = full_at_intervals(config, config.size("full_attention_interval", 4), LINEAR)
    mixers = by_layer_type(config, {FULL: attention, LINEAR: delta_net}, types)
    return decoder(config, mixers, feed_forwards, norm_offset=1)


def qwen3_next(config: Settings, *, is_fused: bool = True) -> Decoder:
    shared = read_mlp(config, "shared_expert_intermediate_size", name="shared_expert")
    return hybrid_qwen(config, qwen_experts(config, shared), is_fused=is_fused)


def qwen3_5_text(config: Settings) -> Decoder:
    config.ignore("mlp_only_layers")
    return hybrid_qwen(config, repeat(read_mlp(config)), is_fused=False)


def qwen3_5_moe_text(config: Settings) -> Decoder:
    config.require(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    return qwen3_next(config, is_fused=False)


def gemma(config: Settings, full: Attention, local: Attention, interval: int) -> Decoder:
    config.ignore("hidden_act", "sliding_window_size")  # Older names, which transformers does not read.
    scale = config.number("query_pre_attn_scalar") ** -0.5
    local = replace(local, scale=scale, window=config.size("sliding_window"))
    types = full_at_intervals(config, interval, SLIDING)
    return decoder(
        config,
        by_layer_type(config, {FULL: replace(full, scale=scale), SLIDING: local}, types),
        repeat(read_mlp(config, key="hidden_activation")),
        norms=(
            Norms("input_layernorm", "post_attention_layernorm"),
            Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        ),
        norm_offset=1,
        embedding_scale=math.sqrt(config.size("hidden_size")),
        logit_softcap=config.optional_number("final_logit_softcapping"),
    )


def gemma2(config: Settings) -> Decoder:
    config.require(sliding_window_pattern=2)
    softcap = config.optional_number("attn_logit_softcapping")
    attention = read_attention(config, softcap=softcap, **read_bias(config))
    return gemma(config, attention, attention, 2)


def gemma3_text(config: Settings) -> Decoder:
    config.ignore("attn_logit_softcapping")  # transformers does not apply it in Gemma 3.
    ropes = config.section("rope_parameters")
    full, local = ropes.section(FULL), ropes.section(SLIDING)
    ropes.require(rope_type="default")
    ropes.ignore("rope_theta")
    ropes.refuse_unread()
    if config.take("rope_scaling"):
        full, base = config.section("rope_scaling"), full.take("rope_theta")
        config.override("rope_theta", base)
    local.add_defaults(rope_theta=config.number("rope_local_base_freq", 10000))
    first, second = (
        read_attention(config, rope, norms=QK_NORMS, **read_bias(config)) for rope in (full, local)
    )
    return gemma(config, first, second, config.size("sliding_window_pattern", 6))


def lfm2(config: Settings) -> Decoder:
    config.override("tie_word_embeddings", config.take("tie_embedding"))
    config.override("intermediate_size", config.take("block_ff_dim"))
    config.override("rope_theta", config.take("theta"))
    config.add_defaults(rms_norm_eps=config.number("norm_eps", 1e-5))
    config.require(block_use_swiglu=True, use_pos_enc=True)
    # How training began, and second names of sizes that the tensors confirm.
    config.ignore("*_init", "*_init_scale", "block_dim", "block_norm_eps", "conv_dim*", "num_heads")
    width, multiple = config.size("intermediate_size"), config.size("block_multiple_of", 256)
    multiplier = config.optional_number("block_ffn_dim_multiplier")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        width = math.ceil(int(multiplier * width) / multiple) * multiple if multiplier else width
    numbers = layer_numbers(config)
    attending = config.integers("full_attn_idxs", numbers)
    mixers: dict[str, Mixer] = {
        FULL: read_attention(config, norms=("q_layernorm", "k_layernorm"), output="out_proj"),
        "conv": ShortConvolution(config.size("conv_L_cache", 3), config.flag("conv_bias")),
    }
    return decoder(
        config,
        by_layer_type(config, mixers, (FULL if number in attending else "conv" for number in numbers)),
        repeat(Mlp(width, "silu", projections=NUMBERED, name="feed_forward")),
        norms=(Norms("operator_norm"), Norms("ffn_norm")),
        final_norm="embedding_norm",
    )


def gpt_oss(config: Settings) -> Decoder:
    config.ignore("experts_per_token", "initial_context_length")  # Second names, for OpenAI's own code.
    config.require(hidden_act="silu")
    attention = read_attention(config, has_sinks=True, **read_bias(config))
    mixers = with_windows(config, attention, config.size("sliding_window"), lambda number: number % 2 == 0)
    clamp = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
    experts = read_experts(config, read_mlp(config, has_bias=True), clamp=clamp, router="router")
    return decoder(config, mixers, repeat(experts))


ARCHITECTURES: dict[str, Callable[[Settings], Decoder]] = {
    describe.__name__: describe
    for describe in (
        *(llama, mistral, mixtral, qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_5_text, qwen3_5_moe_text),
        *(gemma2, gemma3_text, phi3, granite, olmo2, smollm3, lfm2, gpt_oss),
    )
}
# Models that also take images, with the type of their text_config.
MULTIMODAL = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
