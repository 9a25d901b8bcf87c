"""The least that a runtime must read and multiply for each token, by the model's shapes."""

from __future__ import annotations

import math

from tilefuse.checkpoints._blocks import Attention, Decoder, Experts, FeedForward, Mixer

from bench.generation.random_checkpoints import weights_of_block
from bench.workloads.int4 import BLOCK

# The codes, and a scale of 16 bits.
BLOCK_BYTES = BLOCK // 2 + 2
FLOAT16_BYTES = 2


def active_weights(block: Mixer | FeedForward, decoder: Decoder) -> int:
    """Those of the matrices that one token is multiplied by."""
    sizes = [math.prod(one.shape) for one in weights_of_block(block, "", decoder) if len(one.shape) == 2]
    if isinstance(block, Experts):
        router, *experts = sizes
        return router + sum(experts) * block.chosen // block.count
    return sum(sizes)


def weight_bytes(decoder: Decoder) -> float:
    in_layers = sum(active_weights(block, decoder) for layer in decoder.layers for block in layer)
    return (in_layers + decoder.vocabulary * decoder.width) / BLOCK * BLOCK_BYTES


def cache_bytes(decoder: Decoder, positions: float) -> float:
    attentions = [mixer for mixer, _ in decoder.layers if isinstance(mixer, Attention)]
    return sum(2 * one.kv_heads * one.head_size for one in attentions) * positions * FLOAT16_BYTES


def prefill_multiply_adds(decoder: Decoder, length: int) -> float:
    """Its layers are all alike. All tokens but one need only their keys and values from the last layer."""
    attention, mlp = decoder.layers[0]
    assert isinstance(attention, Attention)
    scores_and_sums = 2 * attention.heads * attention.head_size * (length + 1) / 2
    layer = active_weights(attention, decoder) + active_weights(mlp, decoder) + scores_and_sums
    return (len(decoder.layers) - 1) * layer + 2 * attention.kv_heads * attention.head_size * decoder.width
