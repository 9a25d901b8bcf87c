"""The models that generate, and the prompts that suit each."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from tilefuse.checkpoints import Checkpoint

from bench.generation import random_checkpoints
from bench.generation.shapes import CONFIGS
from bench.generation.store import STORE, digest, kept
from bench.workloads import int4
from models.sentences import SENTENCES
from models.smollm import QUESTIONS, chat_prompt, tokenizer

Prompt = tuple[int, ...]

# How far below float32's best logit SmolLM2's greedy tokens may be at 4 bits, on average, by kind of text.
FREE_TEXT, REPEATED_TEXT = 1.5, 0.1
# The same for weights that 4 bits hold exactly. Their logits have a deviation of 1.
RANDOM_TEXT = 0.02
# About as long as a question in its chat template.
SHORT_PROMPT_TOKENS = 40


@dataclass(frozen=True)
class Model(ABC):
    name: str

    @abstractmethod
    def checkpoint(self) -> Checkpoint: ...

    @abstractmethod
    def identity(self) -> str:
        """It changes whenever the weights do."""

    @abstractmethod
    def prompt(self, length: int) -> tuple[list[Prompt], float]:
        """One prompt, and the judge's tolerance for what follows it."""

    @abstractmethod
    def short_prompts(self, count: int) -> tuple[list[Prompt], float]: ...

    def converted(self, form: str, recipe: str, write: Callable[[Path], object]) -> Path:
        """The folder of one runtime's files. `recipe` holds all that they depend on but the weights."""
        return kept(STORE / self.name / form, f"{self.identity()}\n{recipe}", write)


class SmolLM2(Model):
    def checkpoint(self) -> Checkpoint:
        return fetched(f"HuggingFaceTB/{self.name}-Instruct")

    def identity(self) -> str:
        return self.checkpoint().folder.name  # The hub's commit.

    def prompt(self, length: int) -> tuple[list[Prompt], float]:
        """It repeats itself, so there is one right way to go on, which takes attention to the far context."""
        tokens = tokenizer().encode(" ".join(SENTENCES) + "\n").ids[: length // 3]
        return [tuple(tokens[position % len(tokens)] for position in range(length))], REPEATED_TEXT

    def short_prompts(self, count: int) -> tuple[list[Prompt], float]:
        return [chat_prompt(question) for question in QUESTIONS[:count]], FREE_TEXT


class RandomModel(Model):
    def checkpoint(self) -> Checkpoint:
        write = partial(random_checkpoints.write_checkpoint, CONFIGS[self.name])
        return Checkpoint(self.converted("checkpoint", "", write))

    def identity(self) -> str:
        return f"{json.dumps(CONFIGS[self.name])}\n{digest(random_checkpoints, int4)}"

    def prompt(self, length: int) -> tuple[list[Prompt], float]:
        return self.draw(1, length), RANDOM_TEXT

    def short_prompts(self, count: int) -> tuple[list[Prompt], float]:
        return self.draw(count, SHORT_PROMPT_TOKENS), RANDOM_TEXT

    def draw(self, count: int, length: int) -> list[Prompt]:
        tokens = np.random.default_rng(0).integers(CONFIGS[self.name]["vocab_size"], size=(count, length))
        return list(map(tuple, tokens.tolist()))


@cache
def fetched(repository: str) -> Checkpoint:
    """With every file that an exporter looks for in its folder."""
    checkpoint = Checkpoint(repository)
    checkpoint.repository.require("model.safetensors")
    checkpoint.repository.fetch_text_files()
    return checkpoint
