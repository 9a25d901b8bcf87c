"""Writes a Llama-family checkpoint as a float32 ONNX decoder, without PyTorch, and prints where it is.

./dev exec python -m models.llama HuggingFaceTB/SmolLM2-135M-Instruct build/smollm
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from onnx import TensorProto, helper, numpy_helper

from models.checkpoint import EMBEDDING, HEAD, Array, Checkpoint, UnsupportedCheckpointError

MICROSOFT = "com.microsoft"
DATA_FILE = "model.onnx.data"
# Shape inference cannot read external data, so small constants stay in the model.
LARGEST_INLINE_BYTES = 1024
ALIGNMENT = 64


class Exporter:
    """Spells the decoder as onnxruntime-genai's builder does. A value has the name of its node."""

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self.checkpoint, self.folder = checkpoint, folder
        self.graph = onnx.GraphProto(name="decoder")

    def export(self) -> Path:
        self.checkpoint.open_weights()  # A refusal leaves an earlier export as it is.
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / "model.onnx"
        path.unlink(missing_ok=True)  # If this export is interrupted, the old graph must not get its weights.
        with (self.folder / DATA_FILE).open("wb") as self.data:
            self.decoder()
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        onnx.save(helper.make_model(self.graph, opset_imports=opsets, ir_version=10), path)
        return path

    def constant(self, name: str, value: Array) -> str:
        if value.nbytes <= LARGEST_INLINE_BYTES:
            self.graph.initializer.append(numpy_helper.from_array(value, name))
            return name
        self.data.write(bytes(-self.data.tell() % ALIGNMENT))
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        tensor = self.graph.initializer.add(
            name=name, dims=value.shape, data_type=element, data_location=TensorProto.EXTERNAL
        )
        for key, entry in ("location", DATA_FILE), ("offset", self.data.tell()), ("length", value.nbytes):
            tensor.external_data.add(key=key, value=str(entry))
        self.data.write(value.tobytes())
        return name

    def node(self, op: str, name: str, *inputs: str, more: tuple[str, ...] = (), **attributes: Any) -> str:
        """`more` names the outputs after the first."""
        self.graph.node.append(helper.make_node(op, inputs, [name, *more], name, **attributes))
        return name

    def decoder(self) -> None:
        for name, length in ("input_ids", "sequence_length"), ("attention_mask", "total_sequence_length"):
            self.graph.input.append(batched(name, TensorProto.INT64, length))
        self.graph.output.append(self.logits_info())
        shared = [*self.lengths(), *self.rotations()]
        residual, update = self.embedding(), ""
        for layer in range(self.checkpoint.layers):
            prefix = f"model.layers.{layer}"
            x, residual = self.norm(f"{prefix}.input_layernorm", residual, update)
            update = self.attention(layer, x, shared)
            x, residual = self.norm(f"{prefix}.post_attention_layernorm", residual, update)
            update = self.mlp(f"{prefix}.mlp", x)
        self.head(self.norm("model.norm", residual, update)[0])
        self.graph.node[-1].output[0] = "logits"

    def logits_info(self) -> onnx.ValueInfoProto:
        return batched("logits", TensorProto.FLOAT, "sequence_length", self.checkpoint.vocabulary)

    def lengths(self) -> list[str]:
        """The last position of each sequence, and the length of the longest."""
        ones, axis = self.constant("ones", np.array([1])), self.constant("axis", np.array(1))
        count = self.node("ReduceSum", "mask.count", "attention_mask", ones, keepdims=0)
        last = self.node("Sub", "mask.last", count, ones)
        total = self.node("Gather", "mask.total", self.node("Shape", "mask.shape", "attention_mask"), axis)
        return [self.node("Cast", f"{value}.int32", value, to=TensorProto.INT32) for value in (last, total)]

    def rotations(self) -> list[str]:
        size = self.checkpoint.head_size
        frequencies = self.checkpoint.rope_base ** (-np.arange(0, size, 2) / size)
        angles = np.outer(np.arange(self.checkpoint.positions), frequencies)
        return [self.constant(f"{f.__name__}_cache", f(angles).astype(np.float32)) for f in (np.cos, np.sin)]

    def embedding(self) -> str:
        table = self.constant(EMBEDDING, self.checkpoint[EMBEDDING])
        return self.node("Gather", "model.embed_tokens", table, "input_ids")

    def head(self, x: str) -> None:
        if self.checkpoint.is_tied:
            self.node("MatMul", "lm_head", x, self.node("Transpose", HEAD, EMBEDDING, perm=[1, 0]))
        else:
            self.product("lm_head", x, self.checkpoint[HEAD])

    def product(self, name: str, x: str, matrix: Array) -> str:
        return self.node("MatMul", name, x, self.constant(f"{name}.weight", matrix.T))

    def linear(self, name: str, x: str, parts: list[str] | None = None) -> str:
        """The checkpoint's layer of that name, or its layers `parts` side by side."""
        parts = parts or [name]
        y = self.product(name, x, np.concatenate([self.checkpoint[f"{part}.weight"] for part in parts]))
        if f"{parts[0]}.bias" not in self.checkpoint:
            return y
        bias = np.concatenate([self.checkpoint[f"{part}.bias"] for part in parts])
        return self.node("Add", f"{name}.biased", y, self.constant(f"{name}.bias", bias))

    def norm(self, name: str, residual: str, update: str) -> tuple[str, str]:
        """Adds the update, if there is one. Gives the normalized sum, and the sum."""
        weight = self.constant(f"{name}.weight", self.checkpoint[f"{name}.weight"])
        op, total, epsilon = "SimplifiedLayerNormalization", f"{name}.sum", self.checkpoint.epsilon
        if not update:
            return self.node(op, name, residual, weight, epsilon=epsilon, axis=-1, stash_type=1), residual
        more = ("", "", total)
        self.node(f"Skip{op}", name, residual, update, weight, more=more, domain=MICROSOFT, epsilon=epsilon)
        return name, total

    def attention(self, layer: int, x: str, shared: list[str]) -> str:
        checkpoint, name = self.checkpoint, f"model.layers.{layer}.self_attn"

        def declare_cache(stem: str, length: str, side: Any) -> tuple[str, ...]:
            names = f"{stem}.{layer}.key", f"{stem}.{layer}.value"
            shape = checkpoint.kv_heads, length, checkpoint.head_size
            side.extend(batched(one, TensorProto.FLOAT, *shape) for one in names)
            return names

        pasts = declare_cache("past_key_values", "past_sequence_length", self.graph.input)
        qkv = self.linear(f"{name}.qkv_proj", x, [f"{name}.{part}_proj" for part in "qkv"])
        mixed = self.node(
            "GroupQueryAttention",
            name,
            *[qkv, "", "", *pasts, *shared],
            more=declare_cache("present", "total_sequence_length", self.graph.output),
            domain=MICROSOFT,
            num_heads=checkpoint.heads,
            kv_num_heads=checkpoint.kv_heads,
            scale=checkpoint.head_size**-0.5,
            local_window_size=checkpoint.window or -1,
            do_rotary=1,
        )
        return self.linear(f"{name}.o_proj", mixed)

    def mlp(self, name: str, x: str) -> str:
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        silu = self.node("Mul", f"{name}.silu", gate, self.node("Sigmoid", f"{name}.sigmoid", gate))
        return self.linear(f"{name}.down_proj", self.node("Mul", f"{name}.gated", silu, up))


def batched(name: str, element: int, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element, ["batch_size", *shape])


def export(repository: str, folder: Path) -> Path:
    return Exporter(Checkpoint(repository), folder).export()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repository", help="a name on Hugging Face, or a folder with such a checkpoint")
    parser.add_argument("folder", type=Path, help="for model.onnx and its data")
    arguments = parser.parse_args()
    try:
        print(export(arguments.repository, arguments.folder))
    except (
        UnsupportedCheckpointError,
        EntryNotFoundError,
        HfHubHTTPError,
        HFValidationError,
        OSError,
    ) as error:
        sys.exit(f"cannot export {arguments.repository}: {error}")


if __name__ == "__main__":
    main()
