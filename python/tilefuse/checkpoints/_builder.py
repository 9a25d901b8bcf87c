"""Puts a decoder's blocks together as an ONNX graph, whose weights stay in the checkpoint's files."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto

from tilefuse.checkpoints._blocks import Attention, Experts, FeedForward, GatedDeltaNet, Layer, Mixer, Mlp
from tilefuse.checkpoints._checkpoint import Checkpoint
from tilefuse.checkpoints._feed_forward import experts, mlp
from tilefuse.checkpoints._graph import MICROSOFT, batched
from tilefuse.checkpoints._layers import RMS_NORM, Layers
from tilefuse.checkpoints._mixers import attention, gated_delta_net, short_convolution
from tilefuse.checkpoints._rotary import Rotary
from tilefuse.checkpoints._settings import invalid, unsupported
from tilefuse.checkpoints._weights import Linear, Matrix

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Builder(Layers):
    """Spells the decoder as onnxruntime-genai's builder does, so that ONNX Runtime can run it too."""

    def build(self) -> onnx.ModelProto:
        decoder = self.decoder
        for name, length in ("input_ids", "sequence_length"), ("attention_mask", "total_sequence_length"):
            self.graph.input.append(batched(name, TensorProto.INT64, length))
        self.graph.output.append(self.logits_info())
        residual, update = self.scaled(self.embedding(), decoder.embedding_scale), ""
        for number, layer in enumerate(self._layers()):
            prefix = f"model.layers.{number}"
            for block, (before, after) in zip((layer.mixer, layer.feed_forward), decoder.norms):
                self.scope = f"{prefix}.{block.name}"
                x, residual = self._add_and_norm(before and f"{prefix}.{before}", residual, update)
                update = self._block(block, x, number)
                if after:
                    update = self.norm(f"{prefix}.{after}", update, decoder.width)
                update = self.scaled(update, decoder.residual_scale)
        self.scope = "lm_head"
        logits = self.head(self._add_and_norm(f"model.{decoder.final_norm}", residual, update)[0])
        logits = self.scaled(logits, decoder.logit_scale)
        if cap := decoder.logit_softcap:
            self.scaled(self.op("Tanh", self.op("Div", logits, cap)), cap)
        self.graph.node[-1].output[0] = "logits"
        return self.finish()

    def logits_info(self) -> onnx.ValueInfoProto:
        return batched("logits", TensorProto.FLOAT, "sequence_length", self.decoder.vocabulary)

    def embedding(self) -> str:
        return self.to_float(self.node("Gather", "model.embed_tokens", self._table.value, "input_ids"))

    def head(self, x: str) -> str:
        if not self.decoder.is_tied:
            return self.linear("lm_head", x, self.decoder.vocabulary, self.decoder.width)
        return self.node("MatMul", "lm_head", x, self.to_float(self.transpose(self._table.value, 1, 0)))

    @cached_property
    def _table(self) -> Matrix:
        linear = Linear(self.weights, ["model.embed_tokens"], self.decoder.vocabulary, self.decoder.width)
        table = self.matrix(linear)
        if not table.is_by_output or table.order is not None:
            raise unsupported("its embedding is quantized as a linear layer")
        return table

    def _layers(self) -> list[Layer]:
        """Rotary tables give the compiler the context's length. So if no layer rotates, one does by 0."""
        layers = list(self.decoder.layers)
        attending = {n: layer.mixer for n, layer in enumerate(layers) if isinstance(layer.mixer, Attention)}
        if attending and not any(block.rotary for block in attending.values()):
            number, block = attending.popitem()
            still = Rotary(1, np.zeros(block.head_size // 2, np.float32), self.decoder.positions)
            layers[number] = Layer(replace(block, rotary=still), layers[number].feed_forward)
        return layers

    def _block(self, block: Mixer | FeedForward, x: str, layer: int) -> str:
        name = self.scope
        if isinstance(block, Mlp):
            return mlp(self, block, name, x)
        if isinstance(block, Experts):
            return experts(self, block, name, x)
        if isinstance(block, Attention):
            return attention(self, block, name, x, layer)
        if isinstance(block, GatedDeltaNet):
            return gated_delta_net(self, block, name, x, layer)
        return short_convolution(self, block, name, x, layer)

    def _add_and_norm(self, name: str | None, residual: str, update: str) -> tuple[str, str]:
        """Adds the update, if there is one. Gives the sum after the norm, if there is one, and the sum."""
        if not name:
            total = self.op("Add", residual, update) if update else residual
            return total, total
        if not update:
            return self.norm(name, residual, self.decoder.width), residual
        inputs, total = (residual, update, self.norm_weight(name, self.decoder.width)), f"{name}.sum"
        more, epsilon = ("", "", total), self.decoder.epsilon
        return self.node(
            f"Skip{RMS_NORM}", name, *inputs, more=more, domain=MICROSOFT, epsilon=epsilon
        ), total

    def check_nothing_is_left(self) -> None:
        tensors = self.checkpoint.tensors
        if self.decoder.is_tied and HEAD in tensors:
            head = self.weights.take(HEAD, (self.decoder.vocabulary, self.decoder.width))
            if EMBEDDING not in tensors or not head.has_values_of(tensors[EMBEDDING]):
                raise invalid(f"it sets tie_word_embeddings, but its {HEAD} differs")
        self.weights.refuse_unused()


def to_onnx(checkpoint: Checkpoint) -> onnx.ModelProto:
    """A small model, whose external data are the safetensors in `checkpoint.folder`."""
    builder = Builder(checkpoint)
    model = builder.build()
    builder.check_nothing_is_left()
    return model
