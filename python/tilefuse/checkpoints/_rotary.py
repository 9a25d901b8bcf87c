"""The frequencies of rotary position embeddings, and the ways to stretch them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilefuse.checkpoints._safetensors import Array
from tilefuse.checkpoints._settings import LARGEST_SIZE, Settings, is_positive

TRAINED_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True, eq=False)
class Rotary:
    base: float
    frequencies: Array  # For each pair of a head's elements that turns, in float32 as in transformers.
    positions: int  # How many the model is made for.
    gain: float = 1  # A factor on the cosines and sines.
    # LongRoPE: all of a sequence that is longer than `switch` has other frequencies.
    switch: int = 0
    long_frequencies: Array | None = None

    def table(self, positions: int) -> tuple[Array, Array]:
        """The position in each row, and which frequencies it has: 1 for the long ones."""
        if self.long_frequencies is None:
            return np.arange(positions), np.zeros(positions, np.int64)
        counts = self.switch, positions
        return np.concatenate([np.arange(count) for count in counts]), np.repeat([0, 1], counts)


def _slowed(rotary: Rotary, factor: float, share: Array) -> Array:
    """Mixes each frequency with one that is `factor` times lower, which gets that share."""
    share = share.clip(0, 1)
    mixed: Array = rotary.frequencies * (1 - share + share / factor)
    return mixed.astype(np.float32)


def _linear(rotary: Rotary, rope: Settings) -> Rotary:
    return replace(rotary, frequencies=rotary.frequencies / np.float32(rope.number("factor")))


def _dynamic(rotary: Rotary, rope: Settings) -> Rotary:
    """It changes the frequencies only beyond max_position_embeddings, where the context ends."""
    rope.number("factor")
    return rotary


def _llama3(rotary: Rotary, rope: Settings) -> Rotary:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.refusal("high_freq_factor", "at least low_freq_factor")
    turns = rotary.frequencies.astype(float) * rope.size(TRAINED_LENGTH) / math.tau
    share = (high - turns) / (high - low) if high > low else (turns < low).astype(float)
    return replace(rotary, frequencies=_slowed(rotary, rope.number("factor"), share))


def _yarn(rotary: Rotary, rope: Settings) -> Rotary:
    trained, pairs = rope.size(TRAINED_LENGTH), len(rotary.frequencies)
    factor = rope.number("factor", rotary.positions / trained)

    def pair_with(turns: float) -> float:
        """The pair that turns so many times over the trained length."""
        return pairs * math.log(trained / (turns * math.tau), rotary.base)

    def gain(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    first, last = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slopes = [rope.number(key) for key in ("mscale", "mscale_all_dim") if rope.take(key)]
    rope.ignore("finetuned", "attn_factor")  # As transformers does.
    return replace(
        rotary,
        frequencies=_slowed(rotary, factor, (np.arange(pairs) - first) / (last - first or 0.001)),
        gain=rope.number("attention_factor", gain(slopes[0]) / gain(slopes[1]) if slopes[1:] else gain(1)),
        # Qwen's recipe for long texts adds YaRN, and leaves max_position_embeddings as it is.
        positions=max(rotary.positions, min(int(factor * trained), LARGEST_SIZE)),
    )


def _longrope(rotary: Rotary, rope: Settings) -> Rotary:
    def divided_by(key: str) -> Array:
        factors, pairs = rope.take(key), len(rotary.frequencies)
        if not isinstance(factors, list) or len(factors) != pairs or not all(map(is_positive, factors)):
            raise rope.refusal(key, f"a list of {pairs} positive numbers")
        return rotary.frequencies / np.array(factors, np.float32)

    trained = rope.size(TRAINED_LENGTH, least=2)
    factor = max(rope.number("factor", rotary.positions / trained), 1)
    short, long = divided_by("short_factor"), divided_by("long_factor")
    gain = rope.number("attention_factor", math.sqrt(1 + math.log(factor, trained)))
    rotary = replace(rotary, frequencies=short, gain=gain)
    return replace(rotary, switch=trained, long_frequencies=long) if trained < rotary.positions else rotary


SCALINGS: dict[str, Callable[[Rotary, Settings], Rotary]] = {
    "default": lambda rotary, _: rotary,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}


def rope_settings(config: Settings) -> Settings:
    """transformers 5 writes rope_parameters, and still prefers the rope_scaling of version 4."""
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    return older if config.take("rope_scaling") else newer


def read_rotary(config: Settings, rope: Settings, head_size: int, *, may_be_partial: bool = False) -> Rotary:
    """`rope` is the part of `config` for this kind of layer."""
    positions = config.size("max_position_embeddings")
    rope.add_defaults(
        rope_theta=config.number("rope_theta", 10000),
        partial_rotary_factor=config.number("partial_rotary_factor", 1),
        rope_type=rope.take("type"),
        original_max_position_embeddings=positions,
    )
    rope.override(TRAINED_LENGTH, config.take(TRAINED_LENGTH))
    if not may_be_partial:
        rope.require(partial_rotary_factor=1)
    size = int(head_size * rope.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise rope.refusal("partial_rotary_factor", f"a share that is whole pairs of a head of {head_size}")
    if (base := rope.number("rope_theta")) == 1:
        raise rope.refusal("rope_theta", "another number")
    frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    rotary = SCALINGS[rope.choice("rope_type", list(SCALINGS))](Rotary(base, frequencies, positions), rope)
    rope.ignore(TRAINED_LENGTH)
    rope.refuse_unread()
    return rotary
