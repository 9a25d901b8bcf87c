"""The contenders that generate text with SmolLM2, and the work that they are given."""

from __future__ import annotations

import json
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilefuse.checkpoints import Checkpoint

from bench.contenders import Command, Contender, Report, Stage, capture, openvino_program
from bench.judge import Judge, Prompt
from bench.workloads.decoders import blocks_of, float32_onnx, int4_onnx, int4_onnx_for_openvino, q4_0_gguf
from models.sentences import SENTENCES
from models.smollm import QUESTIONS, SMOLLM, chat_prompt, tokenizer

CHECKED_TOKENS = 64


@dataclass(frozen=True)
class Job:
    prompts: Callable[[], list[Prompt]]
    tolerance: float  # For the judge's shortfall.
    new_tokens: int
    repeat: int  # Only the last time counts.


def questions(count: int) -> list[Prompt]:
    return [chat_prompt(question) for question in QUESTIONS[:count]]


def prose(length: int) -> list[Prompt]:
    """It repeats itself, so there is one right way to go on, which takes attention to the far context."""
    tokens = tokenizer().encode(" ".join(SENTENCES) + "\n").ids[: length // 3]
    return [tuple(tokens[position % len(tokens)] for position in range(length))]


def prompt_flags(prompts: Iterable[Sequence[int]]) -> list[str]:
    return [word for prompt in prompts for word in ("--prompt", ",".join(map(str, prompt)))]


def multiply_adds_for_each_token(_: Stage) -> float:
    """Those of the layers' weights. A prompt needs the head just once."""
    checkpoint = Checkpoint(SMOLLM)
    model, (attention, mlp) = checkpoint.decoder, blocks_of(checkpoint)
    projections = 2 * (attention.heads + attention.kv_heads) * attention.head_size
    return len(model.layers) * model.width * (projections + 3 * mlp.width)


def make_judge(stage: Stage) -> Judge:
    return Judge(stage.file(float32_onnx))


@dataclass(frozen=True)
class Generator(Contender):
    """It is timed only if it goes on with each prompt much as float32 does."""

    job: Job

    @abstractmethod
    def program(self, stage: Stage) -> Command: ...

    def check(self, stage: Stage, prompt: Prompt, tokens: list[int]) -> None:
        stage.shared(make_judge).check(prompt, tokens, self.job.tolerance)

    def set_up(self, stage: Stage) -> Command:
        prompts = self.job.prompts()
        command = [*self.program(stage), *prompt_flags(prompts), "--threads", stage.threads]
        sequences = json.loads(capture(*command, "--max-new-tokens", str(CHECKED_TOKENS)))["sequences"]
        try:
            for index, prompt in enumerate(prompts):
                self.check(stage, prompt, sequences[index]["tokens"])
        except AssertionError as error:
            sys.exit(f"{self} is wrong: {error}")
        return [*command, "--max-new-tokens", str(self.job.new_tokens), "--repeat", str(self.job.repeat)]

    def report(self, command: Command, seconds: float) -> Report:
        """The job sets how long it takes."""
        start = time.perf_counter()
        output = capture(*command)
        # A peer gives its own figure, which leaves out starting Python and loading the libraries.
        report: Report = {"whole_seconds": time.perf_counter() - start, **json.loads(output)}
        for phase in "prefill", "decode":
            if rate := report[f"{phase}_tokens_per_second"]:
                report[f"{phase}_seconds_per_token"] = 1 / rate
        return report


class TilefuseGenerator(Generator):
    def plan(self, stage: Stage) -> Path:
        flags = "--paged-kv --kv-type f16 --quantize int4 --activations int8"
        return stage.plan(stage.file(float32_onnx), flags)

    def bytes_for_each_token(self, stage: Stage) -> float:
        """The weights, and the cache as it is halfway through the decoding."""
        checkpoint, (prompt,) = Checkpoint(SMOLLM), self.job.prompts()
        weights = json.loads(capture("tilefuse", "inspect", self.plan(stage), "--json"))["weight_bytes"]
        attention, _ = blocks_of(checkpoint)
        halves = 2 * len(checkpoint.decoder.layers) * attention.kv_heads * attention.head_size
        return float(weights + 2 * halves * (len(prompt) + self.job.new_tokens / 2))

    def program(self, stage: Stage) -> Command:
        command: Command = ["tilefuse", "generate", self.plan(stage), "--json", "--no-prefix-cache"]
        if len(prompts := self.job.prompts()) > 1:
            # Otherwise a step would do both kinds of work, and its decoding would look cheap.
            command += ["--prompt-chunk", str(sum(map(len, prompts)))]
        return command


class OnnxRuntimeGenerator(Generator):
    def program(self, stage: Stage) -> Command:
        return [sys.executable, "-m", "bench.workers.onnxruntime_generator", stage.file(int4_onnx)]


class OpenVinoGenerator(Generator):
    def program(self, stage: Stage) -> Command:
        return [*openvino_program("bench.workers.openvino_generator"), stage.file(int4_onnx_for_openvino)]


@dataclass(frozen=True)
class LlamaCppGenerator(Generator):
    flash_attention: bool

    def program(self, stage: Stage) -> Command:
        flags = ["--flash-attention"] if self.flash_attention else []
        return [sys.executable, "-m", "bench.workers.llama_cpp_generator", stage.file(q4_0_gguf), *flags]
