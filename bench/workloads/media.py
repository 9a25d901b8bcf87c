"""The models for images and speech. What ONNX Runtime gives is the result to expect."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from bench.workers.timing import Array
from bench.workloads.floats import Recipe, Workload, save_inputs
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


def branch_taken(merged: Recipe, folder: Path) -> Workload:
    """The half of whisper's decoder that runs, as a model of its own. OpenVINO cannot compile the If."""
    workload = merged(folder)
    model, inputs = onnx.load(workload.model), dict(np.load(workload.inputs[0]))
    name = "then_branch" if inputs["use_cache_branch"].item() else "else_branch"
    (branch,) = (attribute.g for attribute in model.graph.node[0].attribute if attribute.name == name)
    read = {value for node in branch.node for value in node.input}
    branch.input.extend(info for info in model.graph.input if info.name in read)
    branch.initializer.extend(weight for weight in model.graph.initializer if weight.name in read)
    alone = onnx.helper.make_model(branch, opset_imports=model.opset_import, ir_version=model.ir_version)
    onnx.save(alone, folder / "branch.onnx")
    used = {info.name: inputs[info.name] for info in branch.input}
    return replace(workload, model=folder / "branch.onnx", inputs=save_inputs(used, folder))
