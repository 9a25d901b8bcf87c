"""Converts checkpoints for llama.cpp, whose own converter needs PyTorch and a tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tilefuse.checkpoints import Checkpoint
from tilefuse.checkpoints._blocks import (
    Attention,
    Decoder,
    Experts,
    FeedForward,
    GatedDeltaNet,
    Mixer,
    Mlp,
    ShortConvolution,
)
from tilefuse.checkpoints._builder import EMBEDDING, HEAD

from bench.workers.timing import Array
from bench.workloads.int4 import ggml_blocks, round_to_int4

Tensors = Iterator[tuple[str, Array]]

# llama.cpp's names for each model_type: its own, and those of the feed-forward's norm and the final norm.
ARCHITECTURES = {
    "llama": ("llama", "ffn_norm", "output_norm"),
    "qwen3": ("qwen3", "ffn_norm", "output_norm"),
    "qwen3_moe": ("qwen3moe", "ffn_norm", "output_norm"),
    "lfm2": ("lfm2", "ffn_norm", "token_embd_norm"),
    "qwen3_5_text": ("qwen35", "post_attention_norm", "output_norm"),
}
# How Qwen3.5 shares its frequencies out among the axes of a position. For text, those are equal.
ROTARY_SECTIONS = [11, 11, 10, 0]


def model_type(checkpoint: Checkpoint) -> str:
    return str(json.loads((checkpoint.folder / "config.json").read_text())["model_type"])


def gguf_writer(checkpoint: Checkpoint, path: Path, has_tokenizer: bool) -> Any:
    """With all but the weights."""
    import gguf

    writer = gguf.GGUFWriter(path, ARCHITECTURES[model_type(checkpoint)][0])
    if has_tokenizer:
        add_smollm_tokenizer(writer, checkpoint.repository.require("tokenizer.json"))
    else:
        writer.add_tokenizer_model("none")
    add_sizes(writer, checkpoint.decoder)
    return writer


def finish_gguf(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_smollm_tokenizer(writer: Any, file: Path) -> None:
    model = json.loads(file.read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in model["merges"]])
    writer.add_eos_token_id(model["vocab"]["<|im_end|>"])


def add_sizes(writer: Any, decoder: Decoder) -> None:
    writer.add_vocab_size(decoder.vocabulary)
    writer.add_block_count(len(decoder.layers))
    writer.add_embedding_length(decoder.width)
    writer.add_context_length(decoder.positions)
    writer.add_layer_norm_rms_eps(decoder.epsilon)
    mixers = [layer.mixer for layer in decoder.layers]
    for block in {type(block): block for layer in decoder.layers for block in layer}.values():
        if isinstance(block, Attention):
            assert block.rotary
            writer.add_head_count(block.heads)
            # No heads is what marks a layer of short convolution.
            writer.add_head_count_kv(
                [0 if isinstance(one, ShortConvolution) else block.kv_heads for one in mixers]
            )
            writer.add_key_length(block.head_size)
            writer.add_value_length(block.head_size)
            writer.add_rope_freq_base(block.rotary.base)
            writer.add_rope_dimension_count(2 * len(block.rotary.frequencies))
        elif isinstance(block, ShortConvolution):
            writer.add_shortconv_l_cache(block.taps)
        elif isinstance(block, GatedDeltaNet):
            writer.add_ssm_conv_kernel(block.taps)
            writer.add_ssm_state_size(block.key_size)
            writer.add_ssm_group_count(block.key_heads)
            writer.add_ssm_time_step_rank(block.value_heads)
            writer.add_ssm_inner_size(block.value_heads * block.value_size)
            writer.add_rope_dimension_sections(ROTARY_SECTIONS)
        elif isinstance(block, Experts):
            writer.add_expert_count(block.count)
            writer.add_expert_used_count(block.chosen)
            writer.add_expert_feed_forward_length(block.expert.width)
        else:
            writer.add_feed_forward_length(block.width)


def q4_0(matrix: Array) -> Array:
    return ggml_blocks(*round_to_int4(matrix))


def interleaved(matrix: Array, head_size: int) -> Array:
    """llama.cpp's Llama rotates neighbours, where the checkpoint pairs the two halves of a head."""
    return matrix.reshape(-1, 2, head_size // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def tensors_of_block(checkpoint: Checkpoint, block: Mixer | FeedForward, name: str) -> Tensors:
    """Projections are joined wherever llama.cpp can take them as one."""

    def matrix(*parts: str) -> Array:
        return np.concatenate([q4_0(checkpoint[f"{name}.{part}.weight"]) for part in parts])

    if isinstance(block, Mlp):
        for role, part in block.projections._asdict().items():
            yield f"ffn_{role}.weight", matrix(part)
    elif isinstance(block, Experts):
        yield "ffn_gate_inp.weight", matrix(block.router)
        for role, part in block.expert.projections._asdict().items():
            stack = [matrix(f"experts.{number}.{part}") for number in range(block.count)]
            yield f"ffn_{role}_exps.weight", np.stack(stack)
    elif isinstance(block, Attention):
        rotated = matrix("q_proj", "k_proj")
        if model_type(checkpoint) == "llama":
            rotated = interleaved(rotated, block.head_size)
        yield "attn_qkv.weight", np.concatenate([rotated, matrix("v_proj")])
        for role, part in zip("qk", block.norms):
            yield (
                f"attn_{role}_norm.weight",
                checkpoint[f"{name}.{part}.weight"] + checkpoint.decoder.norm_offset,
            )
        yield "attn_output.weight", matrix(block.output)
    elif isinstance(block, GatedDeltaNet):
        yield "attn_qkv_gate.weight", matrix("in_proj_qkv", "in_proj_z")
        yield "ssm_beta_alpha.weight", matrix("in_proj_b", "in_proj_a")
        yield "ssm_conv1d.weight", checkpoint[f"{name}.conv1d.weight"][:, 0]
        yield "ssm_a", -np.exp(checkpoint[f"{name}.A_log"])
        yield "ssm_dt.bias", checkpoint[f"{name}.dt_bias"]
        yield "ssm_norm.weight", checkpoint[f"{name}.norm.weight"]
        yield "ssm_out.weight", matrix("out_proj")
    else:
        yield "shortconv.in_proj.weight", matrix("in_proj")
        yield "shortconv.conv.weight", checkpoint[f"{name}.conv.weight"][:, 0]
        yield "shortconv.out_proj.weight", matrix("out_proj")


def tensors_of(checkpoint: Checkpoint) -> Tensors:
    decoder, (_, feed_forward_norm, final_norm) = checkpoint.decoder, ARCHITECTURES[model_type(checkpoint)]
    yield "token_embd.weight", q4_0(checkpoint[EMBEDDING])
    for number, layer in enumerate(decoder.layers):
        prefix = f"model.layers.{number}"
        for role, norms in zip(("attn_norm", feed_forward_norm), decoder.norms):
            yield (
                f"blk.{number}.{role}.weight",
                checkpoint[f"{prefix}.{norms.before}.weight"] + decoder.norm_offset,
            )
        for block in layer.mixer, layer.feed_forward:
            for name, tensor in tensors_of_block(checkpoint, block, f"{prefix}.{block.name}"):
                yield f"blk.{number}.{name}", tensor
    yield f"{final_norm}.weight", checkpoint[f"model.{decoder.final_norm}.weight"] + decoder.norm_offset
    if not decoder.is_tied:
        yield "output.weight", q4_0(checkpoint[HEAD])


def write_gguf(checkpoint: Checkpoint, path: Path, has_tokenizer: bool = False) -> None:
    """Every matrix is Q4_0. llama.cpp's own quantizer would keep more bits for the head and the routers."""
    import gguf

    writer = gguf_writer(checkpoint, path, has_tokenizer)
    for name, tensor in tensors_of(checkpoint):
        writer.add_tensor(
            name, tensor, raw_dtype=gguf.GGMLQuantizationType.Q4_0 if tensor.dtype == np.uint8 else None
        )
    finish_gguf(writer)
