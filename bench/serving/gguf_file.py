"""SmolLM2 in the form that llama.cpp's server takes."""

from __future__ import annotations

import json
from pathlib import Path

from tilefuse.checkpoints import Checkpoint

from bench.workloads.decoders import finish_gguf, gguf_writer, q4_0_gguf
from models.fetch import fetch_file
from models.smollm import SMOLLM


def gguf_with_vocabulary(folder: Path) -> Path:
    """The weights of the other benchmarks. A server also needs to spell its tokens."""
    import gguf

    path, vocabulary = (
        folder / "served.gguf",
        json.loads(fetch_file(SMOLLM, "tokenizer.json").read_text())["model"],
    )
    writer = gguf_writer(Checkpoint(SMOLLM), path)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in vocabulary["merges"]])
    writer.add_eos_token_id(vocabulary["vocab"]["<|im_end|>"])
    for tensor in gguf.GGUFReader(q4_0_gguf(folder)).tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish_gguf(writer)
    return path
