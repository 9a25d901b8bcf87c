"""Whole models in float16, each written once for both tilefuse and PyTorch. Their weights are random.

Each takes integers and gives few numbers, so that little crosses the bus.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, TypeVar

import numpy as np

from bench.gpu.graph import Weight
from bench.gpu.layers import TABLE_ROWS, WEIGHTS
from bench.gpu.library import Array

T = TypeVar("T")
EPSILON = 1e-5


@lru_cache(maxsize=128)
def weight(name: str, *shape: int, fan_in: int = 1, format: str | None = None) -> Weight:
    return Weight(name, shape, "float16", fan_in**-0.5, format)


class Ops(Protocol[T]):
    """Heads are [batch, heads, positions, width], and images [batch, channels, height, width]."""

    def embed(self, table: Weight, ids: T) -> T: ...
    def linear(self, x: T, matrix: Weight, bias: Weight | None = None) -> T: ...
    def add(self, a: T, b: T) -> T: ...
    def relu(self, x: T) -> T: ...
    def gelu(self, x: T) -> T: ...
    def swiglu(self, gate: T, up: T) -> T: ...
    def layer_norm(self, x: T, gain: Weight, shift: Weight) -> T: ...
    def rms_norm(self, x: T, gain: Weight) -> T: ...
    def split(self, x: T, sizes: list[int]) -> list[T]: ...
    def split_heads(self, x: T, width: int) -> T: ...
    def merge_heads(self, x: T) -> T: ...
    def rotate(self, heads: T, cosines: Array, sines: Array) -> T: ...
    def attend(self, q: T, k: T, v: T) -> T: ...
    def attend_with_cache(self, q: T, k: T, v: T, layer: int, kv_heads: int, width: int) -> T: ...
    def conv(self, x: T, filters: Weight, bias: Weight, stride: int) -> T: ...
    def max_pool(self, x: T) -> T: ...
    def mean(self, x: T, axes: list[int]) -> T: ...
    def first_position(self, x: T) -> T: ...


class Network(Protocol):
    def __call__(self, ops: Ops[T], ids: T) -> T: ...


def dense(ops: Ops[T], x: T, name: str, depth: int, columns: int) -> T:
    return ops.linear(
        x, weight(name, depth, columns, fan_in=depth), weight(f"{name}.bias", columns, fan_in=100)
    )


@dataclass(frozen=True)
class Attention:
    """Each layer's result is the next one's queries. It has no mask."""

    layers: int
    heads: int = 32
    width: int = 128

    def __call__(self, ops: Ops[T], ids: T) -> T:
        tables = [weight(name, TABLE_ROWS, self.heads * self.width) for name in "qkv"]
        q, k, v = (ops.split_heads(ops.embed(table, ids), self.width) for table in tables)
        for _ in range(self.layers):
            q = ops.attend(q, k, v)
        return ops.merge_heads(ops.first_position(q))


@dataclass(frozen=True)
class MiniLm:
    """The layers of all-MiniLM-L6-v2, on texts without padding, and their mean."""

    layers: int = 6
    hidden: int = 384
    width: int = 32

    def __call__(self, ops: Ops[T], ids: T) -> T:
        def norm(x: T, name: str) -> T:
            return ops.layer_norm(
                x, weight(f"{name}.gain", hidden), weight(f"{name}.shift", hidden, fan_in=100)
            )

        hidden = self.hidden
        x = norm(ops.embed(weight("words", TABLE_ROWS, hidden), ids), "words")
        for i in range(self.layers):
            parts = ops.split(dense(ops, x, f"{i}.qkv", hidden, 3 * hidden), [hidden] * 3)
            mixed = ops.merge_heads(ops.attend(*(ops.split_heads(part, self.width) for part in parts)))
            x = norm(ops.add(x, dense(ops, mixed, f"{i}.out", hidden, hidden)), f"{i}.attention")
            wide = ops.gelu(dense(ops, x, f"{i}.up", hidden, 4 * hidden))
            x = norm(ops.add(x, dense(ops, wide, f"{i}.down", 4 * hidden, hidden)), f"{i}.mlp")
        return ops.mean(x, [1])


@dataclass(frozen=True)
class ResNet:
    """ResNet-50, with its batch norms folded. The input picks images from a table."""

    blocks: tuple[int, ...] = (3, 4, 6, 3)
    channels: int = 64
    pixels: int = 224
    classes: int = 1000

    def __call__(self, ops: Ops[T], ids: T) -> T:
        def conv(x: T, name: str, depth: int, filters: int, taps: int, stride: int = 1) -> T:
            window = weight(name, filters, depth, taps, taps, fan_in=depth * taps**2)
            return ops.conv(x, window, weight(f"{name}.bias", filters, fan_in=100), stride)

        images = ops.embed(weight("images", WEIGHTS, 3, self.pixels, self.pixels), ids)
        x, depth = ops.max_pool(ops.relu(conv(images, "stem", 3, self.channels, 7, 2))), self.channels
        for stage, count in enumerate(self.blocks):
            narrow = self.channels << stage
            for block in range(count):
                name, stride = f"{stage}.{block}", 2 if stage > 0 and block == 0 else 1
                y = ops.relu(conv(x, f"{name}.in", depth, narrow, 1))
                y = ops.relu(conv(y, f"{name}.middle", narrow, narrow, 3, stride))
                skip = x if block > 0 else conv(x, f"{name}.skip", depth, 4 * narrow, 1, stride)
                x, depth = ops.relu(ops.add(conv(y, f"{name}.out", narrow, 4 * narrow, 1), skip)), 4 * narrow
        return dense(ops, ops.mean(x, [2, 3]), "classes", depth, self.classes)


@dataclass(frozen=True)
class Qwen3:
    """Qwen3-4B's shapes, with int4 weights. Its layers take turns on a few sets of them."""

    layers: int = 36
    hidden: int = 2560
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    inner: int = 9728
    vocabulary: int = 151_936
    context: int = 2048

    def __call__(self, ops: Ops[T], ids: T) -> T:
        def project(x: T, name: str, depth: int, columns: int) -> T:
            return ops.linear(x, weight(name, depth, columns, fan_in=depth, format="int4"))

        def norm(x: T, name: str, size: int = self.hidden) -> T:
            return ops.rms_norm(x, weight(f"{name}.gain", size))

        angles = np.outer(np.arange(self.context), 1e6 ** -np.linspace(0, 1, self.width // 2, endpoint=False))
        tables = np.cos(angles).astype(np.float16), np.sin(angles).astype(np.float16)
        sizes = [count * self.width for count in (self.heads, self.kv_heads, self.kv_heads)]
        x = ops.embed(weight("tokens", self.vocabulary, self.hidden), ids)
        for layer in range(self.layers):
            i = layer % WEIGHTS
            parts = ops.split(project(norm(x, f"{i}.attention"), f"{i}.qkv", self.hidden, sum(sizes)), sizes)
            q, k, v = (ops.split_heads(part, self.width) for part in parts)
            q, k = (ops.rotate(norm(heads, f"{i}.heads", self.width), *tables) for heads in (q, k))
            mixed = ops.merge_heads(ops.attend_with_cache(q, k, v, layer, self.kv_heads, self.width))
            x = ops.add(x, project(mixed, f"{i}.out", sizes[0], self.hidden))
            both = project(norm(x, f"{i}.mlp"), f"{i}.up", self.hidden, 2 * self.inner)
            wide = ops.swiglu(*ops.split(both, [self.inner] * 2))
            x = ops.add(x, project(wide, f"{i}.down", self.inner, self.hidden))
        return project(norm(x, "final"), "head", self.hidden, self.vocabulary)
