"""llama.cpp's formats, with an importance matrix, as checkpoints of the values that they hold."""

from __future__ import annotations

import subprocess
from pathlib import Path

import gguf
from tilefuse.checkpoints import Checkpoint
from tilefuse.checkpoints._blocks import Attention
from tilefuse.checkpoints._builder import EMBEDDING

from bench.generation.gguf_files import finish_gguf, gguf_writer, interleaved
from bench.workers.timing import Array
from models.prose import other_paragraphs
from tools.environment import ensure_llama_cpp_tools

# As many tokens as tilefuse calibrates SmolLM2-135M on.
CHUNKS_OF_512 = 24
# Of a layer's weights besides Q, K and V, with the checkpoint's names.
GGUF_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def head_size(checkpoint: Checkpoint) -> int:
    attention = checkpoint.decoder.layers[0].mixer
    assert isinstance(attention, Attention)
    return attention.head_size


def gguf_names(checkpoint: Checkpoint) -> dict[str, str]:
    """By the checkpoint's."""
    parts = {**GGUF_NAMES, **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}}
    names = {EMBEDDING: "token_embd.weight", "model.norm.weight": "output_norm.weight"}
    for layer in range(len(checkpoint.decoder.layers)):
        names |= {
            f"model.layers.{layer}.{theirs}.weight": f"blk.{layer}.{own}.weight"
            for own, theirs in parts.items()
        }
    return names


def is_rotated(name: str) -> bool:
    return "q_proj" in name or "k_proj" in name


def run_tool(name: str, *words: str | Path) -> None:
    subprocess.run([ensure_llama_cpp_tools() / name, *words], check=True, capture_output=True)


class Quantizer:
    def __init__(self, repository: str, folder: Path) -> None:
        self.floats, self.matrix, self.result = (
            folder / f"{name}.gguf" for name in ("floats", "matrix", "result")
        )
        checkpoint = Checkpoint(repository)
        writer = gguf_writer(checkpoint, self.floats, has_tokenizer=True)
        for name, own in gguf_names(checkpoint).items():
            weight = checkpoint[name]
            writer.add_tensor(own, interleaved(weight, head_size(checkpoint)) if is_rotated(name) else weight)
        finish_gguf(writer)

        text = folder / "text.txt"
        text.write_text("\n\n".join(other_paragraphs()))
        options = "--chunks", str(CHUNKS_OF_512), "--process-output", "--no-ppl"
        run_tool("llama-imatrix", "-m", self.floats, "-f", text, "-o", self.matrix, *options)

    def quantize(self, flags: str) -> Path:
        *options, kind = flags.split()
        run_tool("llama-quantize", "--imatrix", self.matrix, *options, self.floats, self.result, kind)
        return self.result


class Dequantized(Checkpoint):
    def __init__(self, repository: str, file: Path) -> None:
        super().__init__(repository)
        self.stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        self.names = gguf_names(self)

    def size(self) -> int:
        """Without the tokenizer, which a plan does not hold either."""
        return sum(int(tensor.n_bytes) for tensor in self.stored.values())

    def __getitem__(self, name: str) -> Array:
        tensor = self.stored[self.names[name]]
        weight: Array = gguf.dequantize(tensor.data, tensor.tensor_type)
        if not is_rotated(name):
            return weight
        pairs = head_size(self) // 2
        return weight.reshape(-1, pairs, 2, self.decoder.width).swapaxes(1, 2).reshape(weight.shape)
