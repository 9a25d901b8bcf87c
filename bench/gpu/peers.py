"""PyTorch and cuBLASLt. Each runs its work as one CUDA graph, and brings the result to the host."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu.layers import WEIGHTS, Chain
from bench.gpu.library import Array
from bench.gpu.networks import Network
from bench.gpu.timing import Contender, Run, contender_of, median_seconds
from bench.gpu.torch_ops import DEVICE, TorchOps

Step = Callable[[Tensor, Tensor], Tensor]

HAS_GPU = DEVICE == "cuda"
torch.backends.cudnn.benchmark = True


def describe() -> str:
    return f"{torch.cuda.get_device_name() if HAS_GPU else 'No GPU'}, PyTorch {torch.__version__}"


def captured(work: Callable[[], Tensor]) -> Run:
    if not HAS_GPU:
        return lambda: np.asarray(work())
    work()  # The libraries choose their kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def run(_kept: object = work) -> Array:
        graph.replay()
        return np.asarray(result.cpu())

    return run


class Dense:
    """A chain on its weights as they are, or in float16 if they are quantized."""

    def __init__(self, chain: Chain, lengths: Sequence[int]) -> None:
        self._layer, self._lengths, ops = chain.layer, lengths, TorchOps()
        kind = torch.float16 if chain.layer.format else getattr(torch, chain.layer.dtype)
        self._table, self._bias = (ops.tensor(weight).to(kind) for weight in (chain.table, chain.bias))
        self._transposed = [ops.tensor(weight, is_transposed=True).to(kind) for weight in chain.weights]

    def _run(self, step: Step, rows: int, length: int) -> Run:
        x = self._table[torch.from_numpy(Chain.input(rows))]

        def work() -> Tensor:
            y = x
            for i in range(length):
                y = step(y, self._transposed[i % WEIGHTS])
            return y[:1]

        return captured(work)

    def _contender(self, step: Step, rows: int) -> Contender:
        return contender_of([self._run(step, rows, length) for length in self._lengths], self._lengths)

    def pytorch(self, rows: int) -> Contender:
        def step(x: Tensor, weight: Tensor) -> Tensor:
            y = torch.nn.functional.linear(x, weight, self._bias)
            return y if self._layer.slope == 1 else torch.nn.functional.leaky_relu_(y, self._layer.slope)

        return self._contender(step, rows)

    def cublaslt(self, rows: int, libraries: Path) -> Contender:
        def address(tensor: Tensor) -> ctypes.c_void_p:
            return ctypes.c_void_p(tensor.data_ptr())

        def step_with(candidate: int) -> Step:
            def step(x: Tensor, weight: Tensor) -> Tensor:
                y, stream = torch.empty_like(x), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
                peer.enqueue(
                    candidate, *map(address, [x, weight, y]), ctypes.c_float(self._layer.slope), stream
                )
                return y

            return step

        peer = ctypes.CDLL(str(libraries / "libcublaslt_peer.so"))
        sizes = map(ctypes.c_int64, [rows, self._layer.depth])
        candidates = peer.prepare(self._table.dtype == torch.float16, *sizes, address(self._bias))
        steps = map(step_with, range(candidates))
        best = min(steps, key=lambda step: median_seconds(self._run(step, rows, 4 * WEIGHTS), 0.005))
        return self._contender(best, rows)


def fastest(make: Callable[[], Contender]) -> Contender:
    """With the quickest of PyTorch's kernels for attention that take the work."""
    contenders = []
    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION:
        try:
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A kernel that refuses says why at length.
                contenders.append(make())
        except RuntimeError:
            continue
    return min(contenders or [make()], key=lambda contender: contender.seconds())


def running(networks: Sequence[Network], lengths: Sequence[int], ids: Array) -> Contender:
    ops, given = TorchOps(), torch.from_numpy(ids).to(DEVICE)
    works = [partial(network, ops, given) for network in networks]
    return fastest(lambda: contender_of(list(map(captured, works)), lengths))


def decoding(network: Network, prompt: Array, scored: int) -> Contender:
    """It times one token after the prompt. Its result is the log-probabilities of the prompt's start."""
    ops, ids = TorchOps(), torch.from_numpy(prompt).to(DEVICE)
    logprobs = network(ops, ids)[0, : scored - 1].float().log_softmax(-1).gather(1, ids[0, 1:scored, None])
    ops.position = prompt.size
    step = fastest(lambda: contender_of([captured(lambda: network(ops, ids[:, -1:]).argmax(-1))], [1]))
    return Contender(np.asarray(logprobs.cpu()), step.seconds)
