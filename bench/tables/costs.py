"""The tables of what is not a model's steady speed: loading, growth, calls and compiling."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from bench.comparison import Comparison
from bench.compiling import Compiling
from bench.contenders import OnnxRuntime, Tilefuse
from bench.embedding import CppCall, InOnnxRuntime, PythonCall, least_work
from bench.growth import self_attention
from bench.report import columns
from bench.tables.floats import bert_peers
from bench.tables.table import FLOAT32, Columns, Table
from bench.workloads.floats import Recipe, dense_layer, minilm, optimized_offline


def loading() -> Table:
    recipe = partial(minilm, 1, 128)
    ours, peers = Tilefuse(recipe, FLOAT32), bert_peers(recipe, FLOAT32)
    rows = [
        Comparison("MiniLM, file to ready session", ours, peers, figure="load_seconds"),
        Comparison("MiniLM, peak memory at 128 tokens", ours, peers, figure="peak_memory_bytes"),
    ]
    return Table("Loading and memory", "The best peer", rows, {"The other peers": columns.other_peers})


def growth() -> Table:
    def pair(name: str, recipe_of: Callable[[int], Recipe], size: int, work: float) -> list[Comparison]:
        small, large = (Tilefuse(recipe_of(one), FLOAT32) for one in (size, 10 * size))
        return [
            Comparison(
                f"{name} from {size} to {10 * size}, {what}",
                small,
                {"": large},
                figure=figure,
                work_growth=times,
            )
            for what, figure, times in (("time", "median_seconds", work), ("memory", "peak_memory_bytes", 10))
        ]

    def minilm_work(tokens: int) -> int:
        """In each layer, for each of its 384 channels."""
        return tokens * (12 * 384 + 2 * tokens)

    rows = [
        *pair("MiniLM's batch", lambda batch: partial(minilm, batch, 128), 2, 10),
        *pair("MiniLM's tokens", lambda n: partial(minilm, 1, n), 50, minilm_work(500) / minilm_work(50)),
        *pair("attention's tokens", lambda tokens: partial(self_attention, tokens), 800, 100),
        *pair("a weight's columns", lambda columns: partial(dense_layer, 128, 2048, columns), 2048, 10),
    ]
    return Table("Growth", "At ten times the size", rows, {"The work's growth": columns.work_growth})


def embedding() -> list[Table]:
    ours, theirs = (PythonCall(least_work, FLOAT32, package) for package in ("tilefuse", "onnxruntime"))
    calls = [
        Comparison("warm call from C++", CppCall("tilefuse"), {"": CppCall("onnxruntime")}),
        Comparison("warm call from Python", ours, {"": theirs}),
    ]
    recipe = partial(minilm, 1, 128)
    hosted = Comparison(
        "plugin, MiniLM at 1x128 tokens",
        InOnnxRuntime(recipe, FLOAT32),
        {"": Tilefuse(recipe, FLOAT32)},
        [OnnxRuntime(partial(optimized_offline, recipe), FLOAT32)],
    )
    extra: Columns = {"Against ONNX Runtime at its best": columns.against_beside}
    return [
        Table("The cost of a call", "ONNX Runtime", calls),
        Table("Inside ONNX Runtime", "tilefuse alone", [hosted], extra, seconds=0.6, figures="ours"),
    ]


def compiling() -> Table:
    small, large = Compiling(7_000), Compiling(70_000)
    rows = [
        Comparison(f"compiling an encoder, {name}", small, {"": large}, figure=figure)
        for name, figure in (("time", "load_seconds"), ("peak memory", "peak_memory_bytes"))
    ]
    return Table("Compiling 7,000 nodes", "70,000 nodes", rows)
