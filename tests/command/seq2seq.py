"""The tiny exports of encoder-decoders, and what transformers made of a few requests."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

EXPORTS = Path(__file__).parent / "exports"
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
COUNT = 24


@dataclass
class Request:
    inputs: dict
    hidden_states: np.ndarray
    prompt: list
    tokens: list
    logprobs: list


def recorded(name):
    saved = np.load(EXPORTS / name / "expected.npz")
    return [
        Request(
            {key.split("/")[2]: saved[key] for key in saved if key.startswith(f"{run}/in/")},
            saved[f"{run}/encoder_hidden_states"],
            *(saved[f"{run}/{part}"].tolist() for part in ("prompt", "tokens", "logprobs")),
        )
        for run in sorted({key.split("/")[0] for key in saved})
    ]
