"""Judges a quantized decoder's greedy tokens by the logits that the model gives them in float32."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from statistics import mean

import numpy as np
import tilefuse
from tilefuse.checkpoints._blocks import Attention, Experts, Mlp

from bench.generation.files import float32_onnx
from bench.generation.models import Model, Prompt
from bench.workers.timing import Array

Cache = dict[str, Array]

# A broken model may only stutter, and then float32 agrees with it, since it copies its context.
LEAST_DISTINCT_SHARE = 1 / 8
# A mixture that repeated itself would find its experts in the processor's cache.
LEAST_DISTINCT_SHARE_WITH_EXPERTS = 3 / 4


class OnnxRuntimeJudge:
    """It reads each prompt once, however many contenders continue it."""

    def __init__(self, model: Model) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # It stays loaded while the contenders are timed.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        self.session = onnxruntime.InferenceSession(float32_onnx(model), options, ["CPUExecutionProvider"])
        self.pasts = self.session.get_inputs()[2:]
        self.caches: dict[Prompt, Cache] = {}

    def run(self, tokens: Sequence[int], cache: Cache) -> tuple[Array, Cache]:
        mask = np.ones((1, cache[self.pasts[0].name].shape[2] + len(tokens)), np.int64)
        inputs = {"input_ids": np.array([tokens]), "attention_mask": mask, **cache}
        logits, *presents = self.session.run(None, inputs)
        return logits[0], {past.name: present for past, present in zip(self.pasts, presents)}

    def shortfall(self, prompt: Prompt, tokens: Prompt) -> float:
        if prompt not in self.caches:
            empty = {one.name: np.zeros((1, one.shape[1], 0, one.shape[3]), np.float32) for one in self.pasts}
            self.caches[prompt] = self.run(prompt[:-1], empty)[1]
        logits, _ = self.run([prompt[-1], *tokens[:-1]], self.caches[prompt])
        return float(np.mean(logits.max(axis=-1) - logits[np.arange(len(tokens)), tokens]))


class TilefuseJudge:
    """For experts and hybrids. ONNX Runtime would copy each token's experts."""

    def __init__(self, model: Model) -> None:
        self.plan = tilefuse.compile(model.checkpoint().folder)

    def shortfall(self, prompt: Prompt, tokens: Prompt) -> float:
        generator = tilefuse.Generator(self.plan)
        (result,) = generator.generate([[*prompt, *tokens]], max_new_tokens=1, prompt_logprobs=1)
        return mean(one.top[0][1] - one.logprob for one in result.prompt_logprobs[-len(tokens) :])


def is_dense(model: Model) -> bool:
    layers = model.checkpoint().decoder.layers
    return all(isinstance(block, (Attention, Mlp)) for layer in layers for block in layer)


def prepare(model: Model) -> None:
    if is_dense(model):
        float32_onnx(model)


@lru_cache(1)  # A model in float32 takes gigabytes.
def judge_of(model: Model) -> OnnxRuntimeJudge | TilefuseJudge:
    return OnnxRuntimeJudge(model) if is_dense(model) else TilefuseJudge(model)


@cache
def shortfall(model: Model, prompt: Prompt, tokens: Prompt) -> float:
    """How far each token's logit is below the largest, given the tokens before it, on average."""
    return judge_of(model).shortfall(prompt, tokens)


def check(model: Model, prompt: Prompt, tokens: Prompt, tolerance: float) -> None:
    gap, distinct = shortfall(model, prompt, tokens), len(set(tokens))
    has_experts = any(isinstance(block, Experts) for _, block in model.checkpoint().decoder.layers)
    share = LEAST_DISTINCT_SHARE_WITH_EXPERTS if has_experts else LEAST_DISTINCT_SHARE
    if not (gap <= tolerance and distinct >= share * len(tokens)):
        raise AssertionError(
            f"its tokens fall {gap:.3f} short of float32's best logit, and {distinct} are distinct"
        )
