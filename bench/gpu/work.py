"""The rows of the benchmark."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from bench.gpu.layers import TABLE_ROWS, WEIGHTS, Chain, Layer
from bench.gpu.library import Array, Generator, Library, Plan, Session
from bench.gpu.networks import Attention, MiniLm, Network, Qwen3, ResNet
from bench.gpu.onnx_ops import model_of
from bench.gpu.timing import Contender, contender_of, median_seconds, tolerance_for

HAS_PEERS = find_spec("torch") is not None
if HAS_PEERS:
    from bench.gpu import peers

SLOPE = 0.125
# Each layer, with its numbers of rows.
MATMULS = [
    (Layer(256, 256, "float32", slope=SLOPE), [256]),
    (Layer(1024, 1024, "float32", slope=SLOPE), [1024]),
    (Layer(4096, 4096, "float32", slope=SLOPE), [1, 128, 4096]),
    (Layer(256, 256, "float16", slope=SLOPE), [256]),
    (Layer(1024, 1024, "float16", slope=SLOPE), [1024]),
    (Layer(4096, 4096, "float16", slope=SLOPE), [1, 16, 128, 4096]),
    *((Layer(8192, 8192, "float16", name), [1, 16, 128, 2048]) for name in ["mxfp4", "int4"]),
    (Layer(8192, 8192, "float32", "mxfp4"), [1]),
    *((Layer(8192, 8192, "float16", name), [1, 128]) for name in ["int8", "fp8"]),
]
SMALL_MATMULS = [(Layer(32, 32, "float32", slope=SLOPE), [1]), (Layer(32, 32, "float16", "mxfp4"), [3])]
# Every layer of a whole model rounds to float16.
NETWORK_TOLERANCE = 2e-2


class Work(NamedTuple):
    """Nothing is made until it is asked for."""

    title: str
    own: Callable[[str], Contender]  # tilefuse, for a target.
    peers: dict[str, Callable[[], Contender]]
    tolerance: float
    expected: Callable[[], Array] | None = None  # By default, the result of the first peer, or of the CPU.


def describe_peers() -> str:
    return peers.describe() if HAS_PEERS else "No PyTorch"


def _on_sessions(plans: Sequence[Plan], lengths: Sequence[int], given: Array, result: Array) -> Contender:
    return contender_of([Session(plan).runner(given, result.copy()) for plan in plans], lengths)


def matmuls(library: Library, layer: Layer, all_rows: list[int], lengths: list[int]) -> Iterator[Work]:
    chain = cache(lambda: Chain(layer))
    plans = cache(lambda target: [Plan(library, chain().model(length), target=target) for length in lengths])
    dense = cache(lambda: peers.Dense(chain(), lengths))
    expected = cache(lambda: chain().first_row_after(lengths[0]))

    def work(rows: int) -> Work:
        def own(target: str) -> Contender:
            return _on_sessions(plans(target), lengths, Chain.input(rows), chain().room_for_result())

        others = {"PyTorch": lambda: dense().pytorch(rows)} if HAS_PEERS else {}
        if HAS_PEERS and peers.HAS_GPU:
            others["cuBLASLt"] = lambda: dense().cublaslt(rows, library.folder)
        return Work(layer.title(rows), own, others, tolerance_for(layer.dtype), expected)

    return map(work, all_rows)


def running(
    library: Library,
    title: str,
    networks: Sequence[Network],
    lengths: list[int],
    ids: Array,
    width: Sequence[int],
) -> Work:
    """`width` is the shape of the result for each item of the batch."""
    models = cache(lambda: [model_of(network, ids.ndim) for network in networks])

    def own(target: str) -> Contender:
        plans = [Plan(library, model, target=target) for model in models()]
        return _on_sessions(plans, lengths, ids, np.empty((len(ids), *width), np.float16))

    others = {"PyTorch": lambda: peers.running(networks, lengths, ids)} if HAS_PEERS else {}
    return Work(title, own, others, NETWORK_TOLERANCE)


def decoding(library: Library, title: str, network: Qwen3, prompt: Array) -> Work:
    scored = min(prompt.size, 8)
    plans = cache(lambda target: Plan(library, model_of(network, 2), target=target, paged_kv=1))

    def own(target: str) -> Contender:
        generator = Generator(
            plans(target), prompt, prompt.size, max_new_tokens=network.context - prompt.size
        )
        for _ in range(4):  # The last replays a graph.
            generator.next_token()
        # A token at a time, so that the kernels are those that are timed.
        scoring = Generator(plans(target), prompt[:, :scored], 1, max_new_tokens=1, prompt_logprobs=0)
        return Contender(scoring.next_token(), lambda: median_seconds(generator.next_token))

    others = {"PyTorch": lambda: peers.decoding(network, prompt, scored)} if HAS_PEERS else {}
    return Work(title, own, others, NETWORK_TOLERANCE)


def all_work(library: Library, is_small: bool) -> Iterator[Work]:
    """Small work is for the emulator."""

    def ids(*shape: int, limit: int = TABLE_ROWS) -> Array:
        return np.random.default_rng(0).integers(limit, size=shape)

    attention, encoder, classifier, decoder = Attention(1), MiniLm(), ResNet(), Qwen3()
    tokens, text, batches, lengths = 2048, 128, [1, 32], [WEIGHTS, 13 * WEIGHTS]
    if is_small:
        attention, encoder = Attention(1, 2, 8), MiniLm(1, 16, 8)
        classifier, decoder = ResNet((1, 1), 2, 16, 10), Qwen3(1, 32, 4, 2, 8, 32, TABLE_ROWS)
        tokens, text, batches, lengths = 5, 3, [2], [1, 2]

    network = partial(running, library)
    yield network(
        f"Attention, {attention.heads} heads of {attention.width}, {tokens} tokens",
        [attention, replace(attention, layers=lengths[0] + 1)],
        [1, lengths[0] + 1],
        ids(1, tokens),
        [1, attention.heads * attention.width],
    )
    for batch in batches:
        yield network(
            f"MiniLM, {batch} texts of {text} tokens", [encoder], [1], ids(batch, text), [encoder.hidden]
        )
        yield network(
            f"ResNet-50, {batch} images", [classifier], [1], ids(batch, limit=WEIGHTS), [classifier.classes]
        )
    yield decoding(library, f"Qwen3-4B in int4, a token after {text}", decoder, ids(1, text))
    for layer, rows in SMALL_MATMULS if is_small else MATMULS:
        yield from matmuls(library, layer, rows, lengths)
