"""The contenders that generate from random checkpoints: a mixture of experts, and hybrids."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache
from statistics import mean

import numpy as np
import tilefuse

from bench.checkpoint_compiling import compiled
from bench.contenders import Command, Stage
from bench.generators import Generator
from bench.judge import Prompt
from bench.workloads.decoders import BLOCK
from bench.workloads.random_checkpoints import active_weights
from bench.workloads.random_models import RandomModel

# The codes, and a scale of 16 bits.
BLOCK_BYTES = BLOCK // 2 + 2
# The tokens that llama.cpp takes in one step.
PROMPT_CHUNK = 512
# A model that repeats itself would find its experts in the processor's cache.
LEAST_DISTINCT_SHARE = 0.75


def random_prompt(model: RandomModel, length: int) -> list[Prompt]:
    vocabulary = model.checkpoint().decoder.vocabulary
    return [tuple(map(int, np.random.default_rng(0).integers(vocabulary, size=length)))]


def active_bytes(model: RandomModel, _: Stage) -> float:
    """By the model's shapes, so that a larger plan does not lower the limit."""
    return active_weights(model.checkpoint().decoder) / BLOCK * BLOCK_BYTES


@lru_cache(1)
def unquantized(model: RandomModel) -> tilefuse.Plan:
    return tilefuse.compile(model.folder())


def shortfall(model: RandomModel, prompt: Prompt, tokens: list[int], threads: int) -> float:
    """As the judge's, but by tilefuse in float32. ONNX Runtime would copy each token's experts."""
    generator = tilefuse.Generator(unquantized(model), threads=threads)
    (result,) = generator.generate([[*prompt, *tokens]], max_new_tokens=1, prompt_logprobs=1)
    return mean(one.top[0][1] - one.logprob for one in result.prompt_logprobs[-len(tokens) :])


@dataclass(frozen=True)
class CheckpointGenerator(Generator):
    model: RandomModel

    def check(self, stage: Stage, prompt: Prompt, tokens: list[int]) -> None:
        gap, distinct = shortfall(self.model, prompt, tokens, int(stage.threads)), len(set(tokens))
        if not (gap <= self.job.tolerance and distinct >= LEAST_DISTINCT_SHARE * len(tokens)):
            raise AssertionError(
                f"its tokens fall {gap:.3f} short of float32's best logit, and {distinct} are distinct"
            )


class TilefuseOnCheckpoint(CheckpointGenerator):
    def program(self, stage: Stage) -> Command:
        flags = ["--json", "--no-prefix-cache", "--prompt-chunk", str(PROMPT_CHUNK)]
        return ["tilefuse", "generate", compiled(self.model).plan, *flags]


@dataclass(frozen=True)
class LlamaCppOnCheckpoint(CheckpointGenerator):
    flash_attention: bool

    def program(self, stage: Stage) -> Command:
        flags = ["--flash-attention"] if self.flash_attention else []
        return [sys.executable, "-m", "bench.workers.llama_cpp_generator", self.model.gguf(), *flags]
