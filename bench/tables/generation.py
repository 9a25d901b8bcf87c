"""The tables of language models, in int4 with int8 activations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bench.comparison import Comparison, Result
from bench.contenders import Contender, Stage
from bench.generation import work
from bench.generation.compiling import CompilingCheckpoint
from bench.generation.contenders import (
    Job,
    LlamaCppGenerator,
    OnnxRuntimeGenerator,
    OpenVinoGenerator,
    TilefuseGenerator,
)
from bench.generation.models import Model, RandomModel, SmolLM2
from bench.limits import MultiplyLimit, ReadLimit
from bench.report import columns
from bench.tables.table import Columns, Table, TableWithoutPeer, against_all

DENSE_MODELS = {
    "SmolLM2-135M": SmolLM2("SmolLM2-135M"),
    "SmolLM2-360M": SmolLM2("SmolLM2-360M"),
    "1/9 of Qwen3-4B": RandomModel("qwen3-4b"),
}
EXPERTS_AND_HYBRIDS = {
    "Qwen3-30B-A3B's shapes, 1/16 of layers and vocabulary": RandomModel("qwen3-30b-a3b"),
    "LFM2-350M's shapes": RandomModel("lfm2-350m"),
    "Qwen3.5-0.8B's shapes": RandomModel("qwen3.5-0.8b"),
}
SHORT, LONG = 128, 2048
# The tokens that llama.cpp takes in one step.
LLAMA_CHUNK = 512
PREFILL, DECODE = "prefill_seconds_per_token", "decode_seconds_per_token"
MEMORY: Columns = {"Peak memory": columns.peak_memory}


def after_prompt(model: Model, length: int) -> Job:
    """A long prompt takes too long to repeat."""
    return Job(model, partial(model.prompt, length), repeat=1 if length >= LONG else 2)


def in_batch(model: Model, count: int) -> Job:
    return Job(model, partial(model.short_prompts, count))


def llama_cpp(job: Job) -> dict[str, Contender]:
    return {
        "llama.cpp": LlamaCppGenerator(job, flash_attention=False),
        "llama.cpp with flash attention": LlamaCppGenerator(job, flash_attention=True),
    }


def all_peers(job: Job) -> dict[str, Contender]:
    genai = {"onnxruntime-genai": OnnxRuntimeGenerator(job), "openvino-genai": OpenVinoGenerator(job)}
    return {**genai, **llama_cpp(job)}


def read_limit(ours: TilefuseGenerator, length: int) -> ReadLimit:
    def size(_: Stage) -> float:
        """With the cache as it is halfway. A plan that is larger than it need be does not lower the limit."""
        decoder = ours.job.model.checkpoint().decoder
        weights: float = min(work.weight_bytes(decoder), ours.inspect()["weight_bytes"])
        return weights + work.cache_bytes(decoder, length + ours.job.new_tokens / 2)

    return ReadLimit(size)


def multiply_limit(model: Model, length: int) -> MultiplyLimit:
    return MultiplyLimit(lambda _: work.prefill_multiply_adds(model.checkpoint().decoder, length), "int8")


def steps(result: Result) -> str:
    assert isinstance(result.comparison.ours, TilefuseGenerator)
    return str(len(result.comparison.ours.inspect()["steps"]))


def dense() -> Table:
    """Rows with the same peers share their processes, so one prompt gives both of its rows."""
    rows = []
    for name, model in DENSE_MODELS.items():
        for length, where in (SHORT, "at short context"), (LONG, f"after {LONG} tokens"):
            job = after_prompt(model, length)
            ours, peers = TilefuseGenerator(job), all_peers(job)
            for what, figure, limit in (
                (f"prefill of {length} tokens", PREFILL, multiply_limit(model, length)),
                (f"decode {where}", DECODE, read_limit(ours, length)),
            ):
                rows.append(Comparison(f"{name}, {what}", ours, peers, figure=figure, limit=limit))
    return against_all("Generation in int4, with int8 activations", rows, {**MEMORY, "Steps": steps})


def first_token() -> Table:
    name = "SmolLM2-135M"
    job = replace(in_batch(DENSE_MODELS[name], 1), new_tokens=1, repeat=1, is_cold=True)
    row = Comparison(
        f"{name}, process start to first token",
        TilefuseGenerator(job),
        all_peers(job),
        figure="whole_seconds",
    )
    return against_all("The first token", [row], MEMORY)


def against_itself(title: str, peer: str, what: str, pair: Callable[[Model], list[Contender]]) -> Table:
    """Decoding in two ways. `pair` gives the one that the row is named for, and then the other."""
    rows = []
    for name, model in DENSE_MODELS.items():
        ours, other = pair(model)
        rows.append(Comparison(f"{name}, {what}", ours, {"": other}, figure=DECODE))
    return Table(title, peer, rows, MEMORY, figures="ours")


def batch() -> Table:
    def pair(model: Model) -> list[Contender]:
        return [TilefuseGenerator(in_batch(model, count)) for count in (8, 1)]

    return against_itself("Generation in a batch", "one sequence", "decode of 8 sequences", pair)


def int8_cache() -> Table:
    rows = []
    for name, model in DENSE_MODELS.items():
        ours, other = (TilefuseGenerator(after_prompt(model, LONG), kv_type) for kv_type in ("int8", "f16"))
        for what, figure in (f"prefill of {LONG} tokens", PREFILL), (f"decode after {LONG} tokens", DECODE):
            rows.append(Comparison(f"{name}, int8 cache, {what}", ours, {"": other}, figure=figure))
    return Table("Generation with an int8 cache", "float16", rows, MEMORY, figures="ours")


def two_ranks() -> Table:
    def pair(model: Model) -> list[Contender]:
        return [TilefuseGenerator(in_batch(model, 1), on_two_ranks=shards) for shards in (True, False)]

    return against_itself("Decoding on ranks of one thread", "one rank", "decode on 2 ranks", pair)


def experts_and_hybrids() -> Table:
    rows = []
    for name, model in EXPERTS_AND_HYBRIDS.items():
        job = replace(after_prompt(model, LLAMA_CHUNK), new_tokens=1)
        ours = TilefuseGenerator(job, prompt_chunk=LLAMA_CHUNK)
        rows.append(Comparison(f"{name}, prefill", ours, llama_cpp(job), figure=PREFILL))
        length = 16
        job = after_prompt(model, length)
        ours = TilefuseGenerator(job)
        limit = read_limit(ours, length)
        rows.append(Comparison(f"{name}, decode", ours, llama_cpp(job), figure=DECODE, limit=limit))
    return against_all("Experts and hybrids, with random weights in int4", rows)


def compiling() -> Table:
    def megabytes(figure: str, result: Result) -> str:
        return f"{result.reports[result.comparison.ours][0][figure] / 1e6:.0f} MB"

    costs: Columns = {
        "Time": columns.ours,
        "Checkpoint": partial(megabytes, "checkpoint_bytes"),
        "Plan": partial(megabytes, "plan_bytes"),
        "Peak anonymous memory": partial(megabytes, "peak_bytes"),
        "Beyond the plan": partial(megabytes, "excess_bytes"),
    }
    rows = [
        Comparison(f"{name}, compiling", CompilingCheckpoint(model), {})
        for name, model in EXPERTS_AND_HYBRIDS.items()
    ]
    return TableWithoutPeer("Compiling a checkpoint to int4", "", rows, costs)
