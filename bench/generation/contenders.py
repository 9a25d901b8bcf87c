"""The contenders that generate, and the work that they are given."""

from __future__ import annotations

import json
import sys
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.contenders import Command, Contender, Report, Stage, capture, openvino_program, python_program
from bench.generation import files, judge
from bench.generation.models import Model, Prompt
from bench.ranks import OneHost
from tools.environment import ensure_genai

# Fewer would say little about a contender.
JUDGED_TOKENS = 64


@dataclass(frozen=True)
class Job:
    model: Model
    prompts: Callable[[], tuple[list[Prompt], float]]  # With the judge's tolerance.
    new_tokens: int = JUDGED_TOKENS
    repeat: int = 2  # Only the last time counts.
    is_cold: bool = False  # Whether the cost of a runtime's first step is to be counted.


@dataclass(frozen=True)
class Generator(Contender):
    """Its time counts only if it goes on with each prompt much as float32 does."""

    job: Job

    @abstractmethod
    def program(self, stage: Stage) -> Command:
        """A command that takes the flags of `tilefuse generate` for prompts, and reports as that does."""

    def prepare(self) -> None:
        """Writes its files and the judge's, which would otherwise be written when they are first needed."""
        with Stage(threads=1) as stage:
            self.program(stage)
        judge.prepare(self.job.model)

    def set_up(self, stage: Stage) -> Command:
        prompts, _ = self.job.prompts()
        flags = [word for prompt in prompts for word in ("--prompt", ",".join(map(str, prompt)))]
        command = [*self.program(stage), *flags, "--max-new-tokens"]
        if self.job.new_tokens < JUDGED_TOKENS:
            self.check(json.loads(capture(*command, str(JUDGED_TOKENS))), JUDGED_TOKENS)
        return [*command, str(self.job.new_tokens), "--repeat", str(self.job.repeat)]

    def report(self, command: Command, seconds: float) -> Report:
        """The job sets how long it takes."""
        start = time.perf_counter()
        output = capture(*command)
        # A peer gives its own figure, which leaves out starting Python and loading the libraries.
        report: Report = {"whole_seconds": time.perf_counter() - start, **json.loads(output)}
        if self.job.new_tokens >= JUDGED_TOKENS:
            self.check(report, self.job.new_tokens)
        for phase in "prefill", "decode":
            if rate := report[f"{phase}_tokens_per_second"]:
                report[f"{phase}_seconds_per_token"] = 1 / rate
        return report

    def check(self, report: Report, new_tokens: int) -> None:
        prompts, tolerance = self.job.prompts()
        sequences = [tuple(sequence["tokens"]) for sequence in report["sequences"]]
        try:
            if (lengths := list(map(len, sequences))) != [new_tokens] * len(prompts):
                raise AssertionError(f"it gave {lengths} tokens, not {new_tokens} for each prompt")
            for prompt, tokens in zip(prompts, sequences):
                judge.check(self.job.model, prompt, tokens, tolerance)
        except AssertionError as error:
            sys.exit(f"{self} is wrong: {error}")


@dataclass(frozen=True)
class TilefuseGenerator(Generator):
    kv_type: str = "f16"
    on_two_ranks: bool = False  # Each is a process of one thread.
    prompt_chunk: int | None = None

    def plan(self) -> Path:
        return files.plan(self.job.model, self.kv_type, ranks=2 if self.on_two_ranks else 1)

    def inspect(self) -> Report:
        facts: Report = json.loads(capture("tilefuse", "inspect", self.plan(), "--json"))
        return facts

    def program(self, stage: Stage) -> Command:
        command: Command = ["tilefuse", "generate", self.plan(), "--json", "--no-prefix-cache"]
        prompts, _ = self.job.prompts()
        # A batch's prompts take one step. If a step did both kinds of work, its decoding would look cheap.
        if chunk := sum(map(len, prompts)) if len(prompts) > 1 else self.prompt_chunk:
            command += ["--prompt-chunk", str(chunk)]
        if self.on_two_ranks:
            return [*OneHost().mpirun(stage), *command, "--threads", "1"]
        return [*command, "--threads", stage.threads]


class Peer(Generator):
    @abstractmethod
    def worker(self) -> Command: ...

    def program(self, stage: Stage) -> Command:
        # OpenVINO repacks its weights in its first step, which takes seconds.
        return [*self.worker(), "--threads", stage.threads, *([] if self.job.is_cold else ["--warm-up"])]


class OnnxRuntimeGenerator(Peer):
    def worker(self) -> Command:
        folder = files.exported(self.job.model, "onnxruntime-genai", files.ONNXRUNTIME_EXPORTER)
        return [*python_program("bench.workers.onnxruntime_generator", ensure_genai()), folder]


class OpenVinoGenerator(Peer):
    def worker(self) -> Command:
        folder = files.exported(self.job.model, "openvino-genai", files.OPENVINO_EXPORTER)
        return [*openvino_program("bench.workers.openvino_generator", ensure_genai()), folder]


@dataclass(frozen=True)
class LlamaCppGenerator(Peer):
    flash_attention: bool

    def worker(self) -> Command:
        flags = ["--flash-attention"] if self.flash_attention else []
        return [sys.executable, "-m", "bench.workers.llama_cpp_generator", files.gguf(self.job.model), *flags]
