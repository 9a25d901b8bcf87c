"""Prints how often SmolLM2, in each format, picks the token that it picks in float32.

The text is its own float32 answers, and each pick follows that text, not the format's earlier picks.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.contenders import Stage, capture, input_flags
from bench.generators import prompt_flags, questions
from bench.judge import Prompt
from bench.report.page import print_row
from bench.tables import FORMAT_ERRORS, INTEGER_FORMATS
from bench.workloads.decoders import float32_onnx
from bench.workloads.floats import save_inputs
from models.checkpoint import Checkpoint
from models.smollm import QUESTIONS, SMOLLM, tokenizer

ANSWER_TOKENS = 96
SETTINGS = [
    # The paged plan wrote the text, so anything but full agreement here is a fault.
    "",
    *(f"--quantize {name}" for name in FORMAT_ERRORS),
    *(f"--quantize {name} --activations int8" for name in INTEGER_FORMATS),
    "--paged-kv --kv-type f16",
    "--paged-kv --kv-type f16 --quantize int4 --activations int8",
]


@dataclass
class Text:
    prompt: Prompt
    answer: list[int]


def generate(stage: Stage, plan: Path, prompts: list[Prompt], tokens: int, *flags: str) -> list[list[int]]:
    options = ["--max-new-tokens", str(tokens), "--threads", stage.threads, "--json", *flags]
    report = json.loads(capture("tilefuse", "generate", plan, *prompt_flags(prompts), *options))
    return [sequence["tokens"] for sequence in report["sequences"]]


def write_texts(stage: Stage) -> list[Text]:
    plan, prompts = stage.plan(stage.file(float32_onnx), "--paged-kv"), questions(len(QUESTIONS))
    end_of_turn = str(tokenizer().token_to_id("<|im_end|>"))
    return list(map(Text, prompts, generate(stage, plan, prompts, ANSWER_TOKENS, "--stop", end_of_turn)))


def misses_in_one_run(stage: Stage, plan: Path, texts: list[Text]) -> int:
    rows = [[*text.prompt, *text.answer] for text in texts]
    # No token sees the padding, since it comes last.
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    checkpoint = Checkpoint(SMOLLM)
    empty = np.zeros((len(texts), checkpoint.kv_heads, 0, checkpoint.head_size), np.float32)
    for layer in range(checkpoint.layers):
        inputs.update({f"past_key_values.{layer}.{part}": empty for part in ("key", "value")})

    folder = stage.new_folder()
    files = input_flags(save_inputs(inputs, folder))
    capture("tilefuse", "run", plan, *files, "--threads", stage.threads, "-o", folder)
    picks = np.load(folder / "logits.npy").argmax(axis=-1)
    return sum(
        int(np.sum(row[len(text.prompt) - 1 :][: len(text.answer)] != text.answer))
        for row, text in zip(picks, texts)
    )


def misses_in_generating(stage: Stage, plan: Path, texts: list[Text]) -> int:
    """A paged plan gives no logits. So it generates, and after each miss starts again from the right text."""
    misses, reach = 0, ANSWER_TOKENS
    while texts:
        attempts = generate(stage, plan, [text.prompt for text in texts], reach)
        rests, longest = [], 0
        for text, attempt in zip(texts, attempts):
            hits = [pick == token for pick, token in zip(attempt, text.answer)]
            judged = len(hits) if all(hits) else hits.index(False) + 1
            misses += not all(hits)
            longest = max(longest, judged)
            if text.answer[judged:]:
                rests.append(Text((*text.prompt, *text.answer[:judged]), text.answer[judged:]))
        # Tokens after a miss are wasted, so ask for few where misses are many.
        texts, reach = rests, min(longest + 1, ANSWER_TOKENS)
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the rows whose flags hold one of these")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with Stage(arguments.threads) as stage:
        model, texts = stage.file(float32_onnx), write_texts(stage)
        tokens = sum(len(text.answer) for text in texts)
        print_row(["Flags", "Plan", f"Top-1 agreement, of {tokens} tokens"])
        print_row(["---"] * 3)
        for flags in SETTINGS:
            if not any(part in flags for part in arguments.only or [""]):
                continue
            # A stage of its own, so that the plans and the logits do not pile up.
            with Stage(arguments.threads) as own:
                plan = own.plan(model, flags)
                count = misses_in_generating if "--paged-kv" in flags else misses_in_one_run
                size, agreement = plan.stat().st_size, 1 - count(own, plan, texts) / tokens
            print_row([f"`{flags}`" if flags else "None", f"{size / 1e6:.0f} MB", f"{agreement:.1%}"])


if __name__ == "__main__":
    main()
