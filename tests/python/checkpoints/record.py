"""Records what transformers 5 gives for each variant. It needs PyTorch, so no test runs it.

python -m tests.python.checkpoints.record
"""

import copy
import json
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.python.checkpoints.variants import (
    NEW_TOKENS,
    PROMPT,
    RECORDED,
    VARIANTS,
    seeded_weights,
    write_checkpoint,
)

# Between a step's two largest logits. Rounding stays far below it.
LEAST_MARGIN = 1e-3
LEAST_DISTINCT = 5
LOGITS = 8
SEEDS = 200


def loader_of(config):
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def shapes_of(name, folder):
    config = copy.deepcopy(VARIANTS[name])
    (folder / "config.json").write_text(json.dumps(config))
    model = loader_of(config).from_config(AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder, save_original_format=not name.endswith("fused"))
    shapes = {}
    with safe_open(folder / "model.safetensors", "pt") as file:
        for tensor in sorted(file.keys()):
            shapes.setdefault(tuple(file.get_slice(tensor).get_shape()), []).append(tensor)
    return list(shapes.items())


@torch.no_grad()
def results_of(name, shapes, seed, folder):
    """Runs the whole sequence for each token, so that no cache has a part in the result."""
    write_checkpoint(folder, VARIANTS[name], seeded_weights(shapes, seed))
    # Only eager attention applies Gemma 2's soft cap.
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = loader_of(VARIANTS[name]).from_pretrained(folder, use_kernels=False, **options)
    assert not any(loading.values()), loading
    tokens = []
    for _ in range(NEW_TOKENS):
        logits = model(torch.tensor([PROMPT + tokens]), use_cache=False).logits[0, -1]
        best = logits.topk(2)
        if best.values[0] - best.values[1] < LEAST_MARGIN:
            return None
        tokens.append(int(best.indices[0]))
    last = [round(logit, 6) for logit in logits[:LOGITS].tolist()]
    return {"seed": seed, "tokens": tokens, "logits": last} if len(set(tokens)) >= LEAST_DISTINCT else None


def main():
    lines = []
    for name in VARIANTS:
        with tempfile.TemporaryDirectory() as temporary:
            shapes = shapes_of(name, Path(temporary))
            attempts = (results_of(name, shapes, seed, Path(temporary, str(seed))) for seed in range(SEEDS))
            results = next(filter(None, attempts))
        lines.append(json.dumps({"name": name, **results, "shapes": shapes}) + "\n")
    RECORDED.write_text("".join(lines))


if __name__ == "__main__":
    main()
