"""The blocks that architectures are described with. A name is that of transformers' module."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Union

from tilefuse.checkpoints._rotary import Rotary


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None
    window: int | None = None
    softcap: float | None = None
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_sinks: bool = False
    is_fused: bool = False  # One qkv_proj.
    is_gated: bool = False  # In q_proj, each head is followed by a gate for its result.
    norms: tuple[str, ...] = ()  # Of the queries and the keys.
    norms_span_heads: bool = False
    output: str = "o_proj"
    name: str = "self_attn"


@dataclass(frozen=True)
class GatedDeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    activation: str
    is_fused: bool  # Two projections, in_proj_qkvz and in_proj_ba, each ordered by key head.
    name: str = "linear_attn"


@dataclass(frozen=True)
class ShortConvolution:
    taps: int
    has_bias: bool
    name: str = "conv"


class Projections(NamedTuple):
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: str
    has_bias: bool = False
    is_fused: bool = False  # One gate_up_proj.
    projections: Projections = Projections()  # noqa: RUF009 (It is immutable.)
    name: str = "mlp"


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    expert: Mlp
    is_normalized: bool = True  # The shares of the chosen experts add up to 1.
    shared: Mlp | None = None
    # gpt-oss's SwiGLU, as (alpha, limit). Gate and up columns alternate, in matrices of [inputs, outputs].
    clamp: tuple[float, float] | None = None
    router: str = "gate"
    name: str = "mlp"


Mixer = Union[Attention, GatedDeltaNet, ShortConvolution]
FeedForward = Union[Mlp, Experts]


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


class Norms(NamedTuple):
    """Those before and after a block, inside its residual connection."""

    before: str | None
    after: str | None = None


@dataclass(frozen=True)
class Decoder:
    vocabulary: int
    width: int
    positions: int
    layers: list[Layer]
    is_tied: bool
    epsilon: float
    norms: tuple[Norms, Norms] = (Norms("input_layernorm"), Norms("post_attention_layernorm"))
    final_norm: str = "norm"
    norm_offset: float = 0  # What is added to a norm's stored weight.
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    logit_softcap: float | None = None
