"""A piper voice and whisper-tiny, as they are published, with inputs for the tests and the benchmarks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models.fetch import fetch_model

Inputs = dict[str, NDArray[Any]]

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER = "Xenova/whisper-tiny"
WHISPER_LAYERS, WHISPER_HEADS, WHISPER_HEAD_SIZE, WHISPER_FRAMES = 4, 6, 64, 1500
# Start a transcript in English, without timestamps.
WHISPER_PROMPT = [50258, 50259, 50359, 50363]


def piper() -> Path:
    return fetch_model(*PIPER)


def whisper_encoder() -> Path:
    return fetch_model(WHISPER, "onnx/encoder_model.onnx")


def whisper_decoder() -> Path:
    return fetch_model(WHISPER, "onnx/decoder_model_merged.onnx")


def phonemes(count: int, noise: float = 0) -> Inputs:
    """Letters at random. As piper has it, 1 starts them, 0 follows each, and 2 ends them."""
    letters = np.random.default_rng(0).integers(14, 39, count)
    ids = np.array([[1, 0, *(one for letter in letters for one in (letter, 0)), 2]])
    return {
        "input": ids,
        "input_lengths": np.array([ids.size]),
        "scales": np.array([noise, 1, noise], np.float32),
    }


def spectrogram() -> Inputs:
    return {
        "input_features": np.random.default_rng(0)
        .uniform(-1, 1, (1, 80, 2 * WHISPER_FRAMES))
        .astype(np.float32)
    }


def decoder_inputs(encoded: NDArray[Any], tokens: list[int], presents: Inputs | None = None) -> Inputs:
    """For the first step or, with what the earlier ones gave, for a later one."""
    inputs = {
        "input_ids": np.array([tokens]),
        "encoder_hidden_states": encoded,
        "use_cache_branch": np.array([presents is not None]),
    }
    empty = np.zeros((1, WHISPER_HEADS, 0, WHISPER_HEAD_SIZE), np.float32)
    for layer in range(WHISPER_LAYERS):
        for cache in ("decoder.key", "decoder.value", "encoder.key", "encoder.value"):
            inputs[f"past_key_values.{layer}.{cache}"] = (
                presents[f"present.{layer}.{cache}"] if presents else empty
            )
    return inputs
