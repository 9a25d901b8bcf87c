"""The models for images and speech. What ONNX Runtime gives is the result to expect."""

from __future__ import annotations

from pathlib import Path

from bench.worker import Array
from bench.workloads import Workload, save_inputs
from models import speech, vision


def outputs_of(model: Path, inputs: dict[str, Array]) -> dict[str, Array]:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return {info.name: value for info, value in zip(session.get_outputs(), session.run(None, inputs))}


def as_workload(model: Path, inputs: dict[str, Array], folder: Path) -> Workload:
    name, expected = next(iter(outputs_of(model, inputs).items()))
    return Workload(model, save_inputs(inputs, folder), expected, name)


def classifier(name: str, folder: Path) -> Workload:
    return as_workload(vision.EXPORTS[name](folder), vision.example_images(), folder)


def piper(folder: Path) -> Workload:
    return as_workload(speech.piper(), speech.phonemes(50), folder)


def whisper_encoder(folder: Path) -> Workload:
    return as_workload(speech.whisper_encoder(), speech.spectrogram(), folder)


def whisper_decoder(folder: Path, *, has_past: bool) -> Workload:
    encoded = outputs_of(speech.whisper_encoder(), speech.spectrogram())["last_hidden_state"]
    inputs = speech.decoder_inputs(encoded, speech.WHISPER_PROMPT)
    if has_past:
        presents = outputs_of(speech.whisper_decoder(), inputs)
        inputs = speech.decoder_inputs(encoded, [int(presents["logits"][0, -1].argmax())], presents)
    return as_workload(speech.whisper_decoder(), inputs, folder)
