"""Checkpoints with the shapes of published models, and seeded random weights in bfloat16."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from tilefuse.checkpoints import Checkpoint
from tilefuse.checkpoints._blocks import Attention, Decoder, Experts, FeedForward, GatedDeltaNet, Mixer, Mlp
from tilefuse.checkpoints._builder import EMBEDDING, HEAD

from bench.workers.timing import Array
from bench.workloads.int4 import BLOCK, ZERO_POINT, round_to_int4

POOL_BLOCKS = 1 << 16
# A code has three significant bits, and bfloat16 has eight.
SCALE_BITS = 5
# With norms of 1, attention would be almost a mean of the values, and would hide a wrong rotation.
QK_GAIN = 1.4


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0


def linear(name: str, outputs: int, inputs: int) -> Weight:
    """It keeps the variance of its input."""
    return Weight(f"{name}.weight", (outputs, inputs), inputs**-0.5)


def norm(name: str, width: int, mean: float) -> Weight:
    return Weight(f"{name}.weight", (width,), 0.2, mean)


def filters(name: str, channels: int, taps: int) -> Weight:
    return Weight(f"{name}.weight", (channels, 1, taps), taps**-0.5)


def weights_of_block(block: Mixer | FeedForward, name: str, decoder: Decoder) -> Iterator[Weight]:
    width = decoder.width

    def output(part: str, inputs: int) -> Weight:
        """Smaller in a deep model, which would otherwise amplify the rounding of its activations."""
        return Weight(f"{name}.{part}.weight", (width, inputs), (inputs * len(decoder.layers)) ** -0.5)

    if isinstance(block, Mlp):
        yield from (linear(f"{name}.{part}", block.width, width) for part in block.projections[:2])
        yield output(block.projections.down, block.width)
    elif isinstance(block, Experts):
        yield linear(f"{name}.{block.router}", block.count, width)
        for number in range(block.count):
            yield from weights_of_block(block.expert, f"{name}.experts.{number}", decoder)
    elif isinstance(block, Attention):
        queries, keys = block.heads * block.head_size, block.kv_heads * block.head_size
        yield linear(f"{name}.q_proj", 2 * queries if block.is_gated else queries, width)
        yield from (linear(f"{name}.{part}_proj", keys, width) for part in "kv")
        yield from (
            norm(f"{name}.{one}", block.head_size, QK_GAIN - decoder.norm_offset) for one in block.norms
        )
        yield output(block.output, queries)
    elif isinstance(block, GatedDeltaNet):
        heads, values = block.value_heads, block.value_heads * block.value_size
        channels = 2 * block.key_heads * block.key_size + values
        for part, outputs in {"qkv": channels, "z": values, "b": heads, "a": heads}.items():
            yield linear(f"{name}.in_proj_{part}", outputs, width)
        yield filters(f"{name}.conv1d", channels, block.taps)
        # A head remembers from a few tokens to a few hundred.
        yield Weight(f"{name}.A_log", (heads,), 1)
        yield Weight(f"{name}.dt_bias", (heads,), 1, -4)
        yield norm(f"{name}.norm", block.value_size, 1)
        yield output("out_proj", values)
    else:
        yield linear(f"{name}.in_proj", 3 * width, width)
        yield filters(f"{name}.conv", width, block.taps)
        yield output("out_proj", width)


def weights_of(decoder: Decoder) -> Iterator[Weight]:
    # A token must outweigh its context, or a router would send all tokens to the same experts. With a tied
    # head it must not, or two similar tokens would predict each other for ever.
    deviation = 0.4 if decoder.is_tied else 1
    for name in [EMBEDDING] if decoder.is_tied else [EMBEDDING, HEAD]:
        yield Weight(name, (decoder.vocabulary, decoder.width), deviation)
    for number, layer in enumerate(decoder.layers):
        for block, norms in zip((layer.mixer, layer.feed_forward), decoder.norms):
            yield norm(f"model.layers.{number}.{norms.before}", decoder.width, 1 - decoder.norm_offset)
            yield from weights_of_block(block, f"model.layers.{number}.{block.name}", decoder)
    # The logits get a deviation of 1. Without the random signs, a tied head would repeat its input.
    gain = decoder.width**-0.5 / deviation
    yield Weight(f"model.{decoder.final_norm}.weight", (decoder.width,), gain, -decoder.norm_offset)


@lru_cache(None)
def pool_of_blocks(deviation: float) -> Array:
    """Normal values that int4 holds exactly, so that every runtime's quantizer gives the same model."""
    codes, scales = round_to_int4(np.random.default_rng(0).normal(0, deviation, (POOL_BLOCKS, BLOCK)))
    fractions, exponents = np.frexp(scales.astype(np.float32))
    scales = np.ldexp(np.rint(fractions * 2**SCALE_BITS), exponents - SCALE_BITS)
    return np.asarray((codes.astype(np.float32) - ZERO_POINT) * scales, ml_dtypes.bfloat16)


def draw(weight: Weight, random: np.random.Generator) -> Array:
    if len(weight.shape) != 2:
        values = random.normal(weight.mean, weight.deviation, weight.shape)
        return values.astype(np.float32).astype(ml_dtypes.bfloat16)
    chosen = random.integers(POOL_BLOCKS, size=math.prod(weight.shape) // BLOCK)
    return pool_of_blocks(weight.deviation).take(chosen, axis=0)


def write_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """One tensor at a time, where the safetensors package would hold them all."""
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights, random = list(weights_of(Checkpoint(folder).decoder)), np.random.default_rng(1)
    entries, end = {}, 0
    for weight in weights:
        start, end = end, end + 2 * math.prod(weight.shape)
        entries[weight.name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for weight in weights:
            draw(weight, random).tofile(file)
