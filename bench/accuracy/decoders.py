"""How far each format moves SmolLM2's predictions."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import tilefuse

from bench.accuracy.llama_cpp import Dequantized, Quantizer
from bench.contenders import capture
from bench.workers.timing import Array
from models.llama import Exporter, export
from models.prose import judged_tokens

CACHED_TOKENS = 2048


@dataclass
class Score:
    size: int
    kl: float
    agreement: float
    seconds: float | None = None  # To compile.

    def cells(self) -> list[str]:
        seconds = "" if self.seconds is None else f"{self.seconds:.0f} s"
        return [f"{self.size / 1e6:.1f} MB", f"{self.kl:.3g}", f"{self.agreement:.1%}", seconds]


def pasts_of(plan: tilefuse.Plan, length: int) -> dict[str, Array]:
    """Empty pasts or, for a paged plan, pools with room for one text."""
    sizes = {"batch_size": 1, "blocks": 1, "block_size": length}
    return {
        past.name: np.zeros(
            [sizes.get(axis, 0) if isinstance(axis, str) else axis for axis in past.shape], past.dtype
        )
        for past in plan.inputs
        if past.name.startswith("past")
    }


def indices_of(tokens: Array, is_paged: bool) -> dict[str, Array]:
    if not is_paged:
        return {"input_ids": tokens[None], "attention_mask": np.ones_like(tokens[None])}
    positions = np.arange(len(tokens))
    return {
        **dict.fromkeys(["input_positions", "slot_mapping", "logit_rows"], positions),
        "input_ids": tokens,
        "seq_lens": positions + 1,
        "table_rows": np.zeros_like(positions),
        "block_tables": np.zeros((1, 1), np.int64),
    }


def log_probabilities(plan: tilefuse.Plan) -> Iterator[Array]:
    """For each judged text."""
    session = tilefuse.InferenceSession(plan)
    is_paged = any(port.name == "block_tables" for port in plan.inputs)
    for tokens in judged_tokens():
        feed = indices_of(tokens, is_paged) | pasts_of(plan, len(tokens))
        logits = session.run(["logits"], feed)[0].reshape(len(tokens), -1)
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

    def with_cache(self, kv_type: Literal["float16", "int8"]) -> Score:
        """The size is that of the cache."""
        plan = tilefuse.compile(self.model, paged_kv=True, kv_type=kv_type)
        return self.score(plan, sum(pool.nbytes for pool in pasts_of(plan, CACHED_TOKENS).values()))

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.repository, self.folder)

    def in_llama_cpp(self, flags: str) -> Score:
        checkpoint = Dequantized(self.repository, self.quantizer.quantize(flags))
        model = Exporter(checkpoint, self.folder / "dequantized").export()
        return self.score(tilefuse.compile(model), checkpoint.size())
