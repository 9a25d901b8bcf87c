"""Compiles a checkpoint in the fastest precision that keeps its predictions close to its own."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tilefuse
from tilefuse._compile import compile_with
from tilefuse._error import Error
from tilefuse._plan import Plan
from tilefuse._samples import tokenized
from tilefuse._terminal import note, progress_bar
from tilefuse.checkpoints import Checkpoint, to_onnx

MOST_DIVERGENCE = 0.01
EXACT = {"quantize": "none", "activations": "float", "kv_type": "float32"}
# From the fastest to the most exact.
PRECISIONS = [
    {"quantize": "int8", "activations": "int8", "kv_type": "float16"},
    {"quantize": "int8", "activations": "float", "kv_type": "float16"},
    {"quantize": "none", "activations": "float", "kv_type": "float16"},
    EXACT,
]

# Model-written, with some prose, dialogue, numbers and code.
PROBE = """\
The harbour town wakes early. By six the boats are back, and the market sells what they caught overnight. \
Prices depend on the weather: after a storm, a kilo of cod can cost 40% more than it did the week before.

Question: A train leaves at 9:15 and covers 210 km at 84 km/h. When does it arrive?
Answer: The trip takes 210 / 84 = 2.5 hours, so it arrives at 11:45.

"Could you explain why leaves change colour?" she asked. He said that trees stop making chlorophyll when \
the days get shorter, which lets the yellow and orange pigments show.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2

In short, measure first, change one thing at a time, and write down what happened.
"""


def _candidates(options: Mapping[str, Any], can_measure: bool) -> list[dict[str, str]]:
    """What the user has set stays. A format for the weights settles the rest too."""
    given = {key: options[key] for key in EXACT if key in options}
    if given.get("quantize", "none") != "none":
        return [PRECISIONS[0] | given]
    if "quantize" in given or not can_measure:
        return [EXACT | given]
    # bfloat16 activations are only for the checkpoint's own weights.
    suitable = [one for one in PRECISIONS if given.get("activations") != "bf16" or one["quantize"] == "none"]
    merged = [precision | given for precision in suitable]
    return [one for index, one in enumerate(merged) if one not in merged[:index]]


def _describe(precision: Mapping[str, str], checkpoint: Checkpoint) -> str:
    weights = "the checkpoint's own" if precision["quantize"] == "none" else precision["quantize"]
    if checkpoint.quantization and precision["quantize"] != "none":
        weights = f"the checkpoint's {checkpoint.quantization.method} codes and otherwise {weights}"
    return f"{weights} weights, {precision['activations']} activations, {precision['kv_type']} cache"


def _probe_tokens(checkpoint: Checkpoint, tokenizer: str | None) -> list[int]:
    if tokenizer is None and not (checkpoint.folder / "tokenizer.json").exists():
        return []
    [tokens], decoder = tokenized([PROBE], tokenizer or checkpoint.folder), checkpoint.decoder
    return [token for token in tokens if token < decoder.vocabulary][: decoder.positions - 1]


def compile_checkpoint(
    checkpoint: Checkpoint, options: Mapping[str, Any], tokenizer: str | None
) -> tuple[Plan, str]:
    """Gives the plan, and a line about its precision. `options` are keywords of `compile` that are set."""
    graph, folder = to_onnx(checkpoint), checkpoint.folder
    tokens = _probe_tokens(checkpoint, tokenizer) if options["paged_kv"] else []
    with tempfile.TemporaryDirectory() as temporary:
        model = Path(temporary, "model.onnx")
        model.write_bytes(graph.SerializeToString())

        def attempt(precision: Mapping[str, str]) -> tuple[Plan, str, bool]:
            keywords = {**options, **precision, "data_folder": folder}
            if precision["quantize"] == "none":
                del keywords["quantize"]
            if not options["paged_kv"]:
                del keywords["kv_type"]
            with progress_bar("Compiling") as progress:
                plan, line = compile_with(model, keywords, progress), _describe(precision, checkpoint)
                if not tokens:
                    return plan, f"{line}; no divergence was measured", True
                progress("measuring the divergence", 1)
                kl = tilefuse.compare(model, plan, samples=[tokens], data_folder=folder).kl
            return plan, f"{line}; KL divergence {kl:.2g}", kl is not None and kl < MOST_DIVERGENCE

        *faster, last = _candidates(options, bool(tokens))
        for precision in faster:
            try:
                plan, line, is_close = attempt(precision)
            except Error as error:
                if error.kind != "unsupported":
                    raise
                note(f"Tried {_describe(precision, checkpoint)}, but {error}")
                continue
            if is_close:
                return plan, line
            del plan  # Two plans may not fit in memory.
            note(f"Tried {line}, which is not under {MOST_DIVERGENCE}")
        return attempt(last)[:2]
