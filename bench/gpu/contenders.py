"""Each runs a chain as one CUDA graph, and brings the first row of its result to the host."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from bench.gpu.layers import TABLE_ROWS, WEIGHTS, Chain
from bench.gpu.library import Array, Session

Run = Callable[[], Array]
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def median_seconds(run: Run, duration: float = 0.02) -> float:
    times: list[float] = []
    while sum(times) < duration:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Tilefuse:
    def __init__(self, chain: Chain, libraries: Path, lengths: list[int]) -> None:
        self._chain = chain
        self._sessions = [Session(libraries, chain.model(length), target="cuda") for length in lengths]

    def runs(self, rows: int) -> list[Run]:
        def run_of(session: Session) -> Run:
            run = session.runner([np.arange(rows) % TABLE_ROWS], [self._chain.table[:1].copy()])
            return lambda: run()[0]

        return list(map(run_of, self._sessions))


class Dense:
    """The peers, on the chain's weights as they are, or in float16 if they are quantized."""

    def __init__(self, chain: Chain, libraries: Path, lengths: list[int]) -> None:
        self._layer, self._lengths = chain.layer, lengths
        kind = torch.float16 if chain.layer.format else getattr(torch, chain.layer.activations)
        self._table, self._bias, *weights = (
            torch.from_numpy(array).cuda().to(kind) for array in [chain.table, chain.bias, *chain.weights]
        )
        self._transposed = [weight.T.contiguous() for weight in weights]
        self._peer = ctypes.CDLL(str(libraries / "libcublaslt_peer.so"))

    def _captured(self, step: Step, rows: int, length: int) -> Run:
        x = y = self._table[torch.arange(rows) % TABLE_ROWS]
        step(x, self._transposed[0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for i in range(length):
                y = step(y, self._transposed[i % WEIGHTS])

        def run(_kept: torch.Tensor = x) -> Array:
            graph.replay()
            return np.asarray(y[:1].cpu())

        return run

    def pytorch(self, rows: int) -> list[Run]:
        def step(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            y = torch.nn.functional.linear(x, weight, self._bias)
            return y if self._layer.slope == 1 else torch.nn.functional.leaky_relu_(y, self._layer.slope)

        return [self._captured(step, rows, length) for length in self._lengths]

    def cublaslt(self, rows: int) -> list[Run]:
        def address(tensor: torch.Tensor) -> ctypes.c_void_p:
            return ctypes.c_void_p(tensor.data_ptr())

        def step_with(candidate: int) -> Step:
            def step(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
                y, stream = torch.empty_like(x), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
                self._peer.enqueue(
                    candidate, *map(address, [x, weight, y]), ctypes.c_float(self._layer.slope), stream
                )
                return y

            return step

        sizes = map(ctypes.c_int64, [rows, self._layer.size])
        candidates = self._peer.prepare(self._table.dtype == torch.float16, *sizes, address(self._bias))
        steps = map(step_with, range(candidates))
        best = min(steps, key=lambda step: median_seconds(self._captured(step, rows, 4 * WEIGHTS), 0.005))
        return [self._captured(best, rows, length) for length in self._lengths]
