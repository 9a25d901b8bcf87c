"""A network in PyTorch, with its fused functions, and with quantized weights decoded to float16."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from bench.gpu.graph import Weight
from bench.gpu.library import Array
from bench.gpu.networks import EPSILON

# The CPU only serves to try the kit out.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TorchOps:
    """The first call of a network uploads its weights. A decoder's new tokens follow `position` others."""

    def __init__(self) -> None:
        self.position = 0
        self._weights: dict[str, Tensor] = {}
        self._rotation: list[Tensor] = []
        self._caches: dict[int, Tensor] = {}

    def tensor(self, weight: Weight, is_transposed: bool = False) -> Tensor:
        if weight.name not in self._weights:
            tensor = torch.from_numpy(weight.values).to(DEVICE, getattr(torch, weight.dtype.name))
            layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            self._weights[weight.name] = (tensor.T if is_transposed else tensor).contiguous(
                memory_format=layout
            )
        return self._weights[weight.name]

    def embed(self, table: Weight, ids: Tensor) -> Tensor:
        return self.tensor(table)[ids]

    def linear(self, x: Tensor, matrix: Weight, bias: Weight | None = None) -> Tensor:
        return functional.linear(x, self.tensor(matrix, is_transposed=True), bias and self.tensor(bias))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def relu(self, x: Tensor) -> Tensor:
        return x.relu_()

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def layer_norm(self, x: Tensor, gain: Weight, shift: Weight) -> Tensor:
        return functional.layer_norm(x, gain.shape, self.tensor(gain), self.tensor(shift), EPSILON)

    def rms_norm(self, x: Tensor, gain: Weight) -> Tensor:
        return functional.rms_norm(x, gain.shape, self.tensor(gain), EPSILON)

    def split(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        return list(x.split(sizes, -1))

    def split_heads(self, x: Tensor, width: int) -> Tensor:
        return x.unflatten(-1, (-1, width)).transpose(1, 2)

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(2)

    def rotate(self, heads: Tensor, cosines: Array, sines: Array) -> Tensor:
        if not self._rotation:
            cos, sin = (torch.from_numpy(table).to(DEVICE) for table in (cosines, sines))
            self._rotation = [torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]
        cos, sin = (table[self.position : self.position + heads.shape[2]] for table in self._rotation)
        return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v)

    def attend_with_cache(
        self, q: Tensor, k: Tensor, v: Tensor, layer: int, kv_heads: int, width: int
    ) -> Tensor:
        """It takes a whole prompt, and then one more token."""
        end = self.position + q.shape[2]
        if self.position == 0:
            self._caches[layer] = q.new_zeros(2, 1, kv_heads, end + 1, width)
        keys, values = self._caches[layer][:, :, :, :end]
        keys[:, :, self.position :], values[:, :, self.position :] = k, v
        return functional.scaled_dot_product_attention(
            q, keys, values, is_causal=self.position == 0, enable_gqa=True
        )

    def conv(self, x: Tensor, filters: Weight, bias: Weight, stride: int) -> Tensor:
        return functional.conv2d(x, self.tensor(filters), self.tensor(bias), stride, filters.shape[-1] // 2)

    def max_pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def mean(self, x: Tensor, axes: list[int]) -> Tensor:
        return x.mean(axes)

    def first_position(self, x: Tensor) -> Tensor:
        return x[:, :, :1]
