"""How far quantizing moves MiniLM's embeddings and ResNet-50's logits."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tilefuse

from bench.workers.timing import Array
from models import vision
from models.fetch import MINILM, fetch_model
from models.prose import judged_paragraphs, other_paragraphs
from models.sentences import SENTENCES, cosines, embeddings

SIDE = 224
CROPS = 64


def saved_size(plan: tilefuse.Plan, folder: Path) -> int:
    plan.save(folder / "model.plan")
    return (folder / "model.plan").stat().st_size


def first_output(session: Any, feed: dict[str, Array]) -> Array:
    output: Array = session.run(None, feed)[0]
    return output


def minilm(folder: Path, has_text: bool = False, **options: Any) -> tuple[int, Array, Array]:
    """The plan's size, and the cosines for text like the calibration's, and for everyday sentences."""
    model, text = fetch_model(MINILM), other_paragraphs() if has_text else None
    plan = tilefuse.compile(model, activations="int8", calibration=text, tokenizer=MINILM, **options)
    exact, own = (partial(first_output, tilefuse.InferenceSession(each)) for each in (model, plan))
    alike, everyday = (
        cosines(embeddings(exact, texts), embeddings(own, texts))
        for texts in (judged_paragraphs(), SENTENCES)
    )
    return saved_size(plan, folder), alike, everyday


def crops(seed: int) -> Array:
    """Of the two photographs that come with scikit-learn, at two sizes, normalized as for ImageNet."""
    from sklearn.datasets import load_sample_images

    random, images = np.random.default_rng(seed), []
    for photo in load_sample_images().images * (CROPS // 2):
        side = random.choice([SIDE, SIDE * 7 // 4])
        top, left = (random.integers(length - side) for length in photo.shape[:2])
        places = np.arange(SIDE) * side // SIDE
        images.append(photo[top + places][:, left + places[:: random.choice([-1, 1])]])
    normalized = (np.array(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)


class ResNet:
    """Each method gives a size, and the logits' relative error and their agreement on the top class."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, vision.export_resnet(folder / "resnet")
        session = tilefuse.InferenceSession(self.model)
        self.input = session.get_inputs()[0].name
        self.samples = [{self.input: image} for image in crops(seed=0)[:, None]]
        self.exact = self.logits(session)

    def logits(self, session: Any) -> Array:
        return np.concatenate(
            [first_output(session, {self.input: image}) for image in crops(seed=1)[:, None]]
        )

    def score(self, session: Any, size: int) -> tuple[int, float, float]:
        own, centred = self.logits(session), self.exact - self.exact.mean(axis=1, keepdims=True)
        error = np.linalg.norm(own - self.exact) / np.linalg.norm(centred)
        return size, float(error), float(np.mean(own.argmax(1) == self.exact.argmax(1)))

    def in_tilefuse(self) -> tuple[int, float, float]:
        plan = tilefuse.compile(self.model, quantize="int8", calibration=self.samples)
        return self.score(tilefuse.InferenceSession(plan), saved_size(plan, self.folder))

    def in_onnx_runtime(self, method: str) -> tuple[int, float, float]:
        """Its file runs on tilefuse, whose integer sums are exact. Its own saturate on AVX2."""
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            get_next = partial(next, iter(self.samples), None)

        folded, quantized = self.folder / "folded.onnx", self.folder / "quantized.onnx"
        quantization.quant_pre_process(self.model, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            quantized,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
        )
        return self.score(tilefuse.InferenceSession(quantized), quantized.stat().st_size)
