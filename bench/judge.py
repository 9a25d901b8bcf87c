"""Judges a quantized decoder's greedy tokens by the logits that ONNX Runtime gives them in float32."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.workers.timing import Array

Prompt = tuple[int, ...]
Cache = dict[str, Array]

# A broken model may only stutter, and then float32 agrees with it, since it copies its context.
FEWEST_DISTINCT_TOKENS = 8


class Judge:
    def __init__(self, model: Path) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        self.pasts = self.session.get_inputs()[2:]
        self.caches: dict[Prompt, Cache] = {}

    def run(self, tokens: Sequence[int], cache: Cache) -> tuple[Array, Cache]:
        mask = np.ones((1, cache[self.pasts[0].name].shape[2] + len(tokens)), np.int64)
        inputs = {"input_ids": np.array([tokens]), "attention_mask": mask, **cache}
        logits, *presents = self.session.run(None, inputs)
        return logits[0], {past.name: present for past, present in zip(self.pasts, presents)}

    def shortfall(self, prompt: Prompt, tokens: list[int]) -> float:
        """How far each token's logit is below the largest, given the tokens before it, on average."""
        if prompt not in self.caches:
            empty = {one.name: np.zeros((1, one.shape[1], 0, one.shape[3]), np.float32) for one in self.pasts}
            self.caches[prompt] = self.run(prompt[:-1], empty)[1]
        logits, _ = self.run([prompt[-1], *tokens[:-1]], self.caches[prompt])
        return float(np.mean(logits.max(axis=-1) - logits[np.arange(len(tokens)), tokens]))

    def check(self, prompt: Prompt, tokens: list[int], tolerance: float) -> None:
        shortfall, distinct = self.shortfall(prompt, tokens), len(set(tokens))
        if not (shortfall <= tolerance and distinct >= FEWEST_DISTINCT_TOKENS):
            raise AssertionError(
                f"its tokens fall {shortfall:.2f} short of float32's best logit, and {distinct} are distinct"
            )
