"""How far each format moves SmolLM2's predictions."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tilefuse

from bench.accuracy.llama_cpp import Dequantized, Quantizer
from bench.contenders import capture
from bench.workers.timing import Array
from models.llama import Exporter, export
from models.prose import judged_tokens


@dataclass
class Score:
    size: int
    kl: float
    agreement: float
    seconds: float | None = None  # To compile.

    def cells(self) -> list[str]:
        seconds = "" if self.seconds is None else f"{self.seconds:.0f} s"
        return [f"{self.size / 1e6:.1f} MB", f"{self.kl:.3g}", f"{self.agreement:.1%}", seconds]


def log_probabilities(plan: tilefuse.Plan) -> Iterator[Array]:
    """For each judged text."""
    session = tilefuse.InferenceSession(plan)
    pasts = {
        past.name: np.zeros((1, int(past.shape[1]), 0, int(past.shape[3])), past.dtype)
        for past in plan.inputs
        if past.name.startswith("past")
    }
    for tokens in judged_tokens()[:, None]:
        feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), **pasts}
        logits = session.run(["logits"], feed)[0][0]
        logits = logits - logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


class Decoder:
    def __init__(self, repository: str, folder: Path) -> None:
        self.repository, self.folder = repository, folder
        self.model = export(repository, folder / "floats")
        self.exact = list(log_probabilities(tilefuse.compile(self.model)))

    def score(self, plan: tilefuse.Plan, size: int, seconds: float | None = None) -> Score:
        figures = [
            ((np.exp(exact) * (exact - own)).sum(axis=1).mean(), (exact.argmax(1) == own.argmax(1)).mean())
            for exact, own in zip(self.exact, log_probabilities(plan))
        ]
        kl, agreement = np.mean(figures, axis=0)
        return Score(size, float(kl), float(agreement), seconds)

    def in_tilefuse(self, flags: str) -> Score:
        plan, start = self.folder / "model.plan", time.perf_counter()
        capture(
            "tilefuse",
            "compile",
            self.model,
            "-o",
            plan,
            "--activations",
            "int8",
            "--quantize",
            *flags.split(),
        )
        seconds = time.perf_counter() - start
        return self.score(tilefuse.Plan.load(plan), plan.stat().st_size, seconds)

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.repository, self.folder)

    def in_llama_cpp(self, flags: str) -> Score:
        checkpoint = Dequantized(self.repository, self.quantizer.quantize(flags))
        model = Exporter(checkpoint, self.folder / "dequantized").export()
        return self.score(tilefuse.compile(model), checkpoint.size())
