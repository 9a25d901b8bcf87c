"""SmolLM2, in the form that each runtime is given. The peers' files hold the same int4 codes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from tilefuse.checkpoints import Checkpoint
from tilefuse.checkpoints._blocks import Attention, Mlp
from tilefuse.checkpoints._builder import EMBEDDING
from tilefuse.checkpoints._graph import MICROSOFT, batched

from bench.workers.timing import Array
from models.llama import Exporter, export
from models.smollm import SMOLLM

BLOCK = 32
ZERO_POINT = 8
# Of a layer's weights besides Q, K and V, with the checkpoint's names.
GGUF_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def blocks_of(checkpoint: Checkpoint) -> tuple[Attention, Mlp]:
    """Of a Llama, whose layers are all alike."""
    attention, mlp = checkpoint.decoder.layers[0]
    assert isinstance(attention, Attention) and isinstance(mlp, Mlp)
    return attention, mlp


def float32_onnx(folder: Path) -> Path:
    return export(SMOLLM, folder)


def round_to_int4(matrix: Array) -> tuple[Array, Array]:
    """Codes and float16 scales, block by block. As in Q4_0, a block's extreme value gets the code 0."""
    blocks = matrix.reshape(len(matrix), -1, BLOCK)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1)
    scales = (extremes / -ZERO_POINT).astype(np.float16)
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)) + ZERO_POINT
    return codes.clip(0, 15).astype(np.uint8), scales


def paired(codes: Array) -> Array:
    pairs: Array = codes[..., ::2] | codes[..., 1::2] << 4
    return pairs


class Int4Exporter(Exporter):
    """What onnxruntime-genai's builder makes when it is asked for speed: int8 activations, one quantized
    table for the embedding and the head, and logits for the last row only."""

    def quantized(self, name: str, matrix: Array) -> list[str]:
        codes, scales = round_to_int4(matrix)
        return [
            self.constant(f"{name}.codes", paired(codes)),
            self.constant(f"{name}.scales", scales[..., 0].astype(np.float32)),
        ]

    def product_of_codes(self, name: str, x: str, weight: list[str], columns: int, depth: int) -> str:
        attributes: dict[str, Any] = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        return self.node("MatMulNBits", name, x, *weight, domain=MICROSOFT, accuracy_level=4, **attributes)

    def product(self, name: str, x: str, matrix: Array) -> str:
        return self.product_of_codes(name, x, self.quantized(name, matrix), *matrix.shape)

    def rows_of(self, codes: str) -> str:
        return self.node("Reshape", "table", codes, self.constant("table.shape", np.array([0, -1])))

    def embedding(self) -> str:
        self.table = codes, scales = self.quantized(EMBEDDING, self.checkpoint[EMBEDDING])
        inputs = self.rows_of(codes), "input_ids", scales
        return self.node("GatherBlockQuantized", "lookup", *inputs, domain=MICROSOFT, block_size=BLOCK)

    def head(self, x: str) -> str:
        last = self.node("Gather", "last_row", x, self.constant("last", np.array([-1])), axis=1)
        sizes = self.decoder.vocabulary, self.decoder.width
        return self.product_of_codes("lm_head", last, list(self.table), *sizes)

    def logits_info(self) -> onnx.ValueInfoProto:
        return batched("logits", TensorProto.FLOAT, 1, self.decoder.vocabulary)


def int4_onnx(folder: Path) -> Path:
    return Int4Exporter(Checkpoint(SMOLLM), folder).export()


class OpenVinoExporter(Int4Exporter):
    """OpenVINO's lookup takes only a constant, so here the embedding has a copy of the head's codes."""

    def rows_of(self, codes: str) -> str:
        pairs = paired(round_to_int4(self.checkpoint[EMBEDDING])[0])
        return self.constant("table", pairs.reshape(len(pairs), -1))


def int4_onnx_for_openvino(folder: Path) -> Path:
    return OpenVinoExporter(Checkpoint(SMOLLM), folder).export()


def ggml_blocks(codes: Array, scales: Array) -> Array:
    """Rows as Q4_0 and MXFP4 store them: each block's scale, then its two halves as low and high nibbles."""
    low, high = np.split(codes, 2, axis=-1)
    scale_bytes = np.ascontiguousarray(scales).view(np.uint8).reshape(*codes.shape[:2], -1)
    return np.concatenate([scale_bytes, low | high << 4], axis=-1).reshape(len(codes), -1)


def gguf_writer(checkpoint: Checkpoint, path: Path) -> Any:
    """With the sizes, but no tokenizer or weights yet."""
    import gguf

    decoder, (attention, mlp) = checkpoint.decoder, blocks_of(checkpoint)
    assert attention.rotary
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(len(decoder.layers))
    writer.add_embedding_length(decoder.width)
    writer.add_feed_forward_length(mlp.width)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_context_length(decoder.positions)
    writer.add_layer_norm_rms_eps(decoder.epsilon)
    writer.add_rope_freq_base(attention.rotary.base)
    writer.add_vocab_size(decoder.vocabulary)
    return writer


def finish_gguf(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def interleaved(matrix: Array, head_size: int) -> Array:
    """llama.cpp rotates neighbours, where the checkpoint pairs the two halves of a head."""
    return matrix.reshape(-1, 2, head_size // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def q4_0_gguf(folder: Path) -> Path:
    """Every matrix is Q4_0. llama.cpp's own quantizer would keep 8 bits for the head, which is slower."""
    import gguf

    checkpoint, path = Checkpoint(SMOLLM), folder / "model.gguf"
    writer = gguf_writer(checkpoint, path)
    writer.add_tokenizer_model("none")

    def add(name: str, weight: Array) -> None:
        if weight.ndim == 1:
            writer.add_tensor(f"{name}.weight", weight)
            return
        rows = ggml_blocks(*round_to_int4(weight))
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    add("token_embd", checkpoint[EMBEDDING])
    add("output_norm", checkpoint["model.norm.weight"])
    for layer in range(len(checkpoint.decoder.layers)):
        q, k, v = (checkpoint[f"model.layers.{layer}.self_attn.{part}_proj.weight"] for part in "qkv")
        q, k = (interleaved(matrix, blocks_of(checkpoint)[0].head_size) for matrix in (q, k))
        add(f"blk.{layer}.attn_qkv", np.concatenate([q, k, v]))
        for name, source in GGUF_NAMES.items():
            add(f"blk.{layer}.{name}", checkpoint[f"model.layers.{layer}.{source}.weight"])
    finish_gguf(writer)
    return path
