"""Every comparison that is measured, in the tables that show them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from bench.checkpoint_compiling import CompilingCheckpoint
from bench.checkpoint_generators import (
    LlamaCppOnCheckpoint,
    TilefuseOnCheckpoint,
    active_bytes,
    random_prompt,
)
from bench.comparison import Comparison, Result
from bench.compiling import Compiling
from bench.contenders import Contender, LlamaCpp, OnnxRuntime, OpenVino, Tilefuse, Tolerance
from bench.embedding import CppCall, InOnnxRuntime, PythonCall, least_work
from bench.generators import (
    Job,
    LlamaCppGenerator,
    OnnxRuntimeGenerator,
    OpenVinoGenerator,
    TilefuseGenerator,
    multiply_adds_for_each_token,
    prose,
    questions,
)
from bench.growth import self_attention
from bench.limits import Limit, MultiplyLimit, ReadLimit, multiply_adds, operand_bytes
from bench.ranks import AllReduceProbe, Launcher, OneHost, OneRank, TwoHosts, TwoRanks, rate_to_match
from bench.report import chart, columns
from bench.workloads import media as media_workloads
from bench.workloads.collectives import all_reduce, mlp, product
from bench.workloads.floats import Recipe, dense_layer, minilm, optimized_offline
from bench.workloads.quantized import (
    SIZE,
    chain,
    example,
    example_in_float32,
    float32_layer,
    fp8_layer,
    int4_layer,
    minilm_dynamic_int8,
    mxfp4_layer,
)
from bench.workloads.random_models import RandomModel

Columns = dict[str, Callable[[Result], str]]

FLOAT32 = Tolerance(largest=1e-4)
# The relative error that each format may cause in a product with normal weights.
FORMAT_ERRORS = {
    "int8": 0.015,
    "int4": 0.12,
    "mxfp4": 0.14,
    "nvfp4": 0.12,
    "mxfp8": 0.04,
    "fp8": 0.04,
    "hifloat8": 0.045,
    "bf16": 0.004,
}
# Those that can take int8 activations.
INTEGER_FORMATS = ("int8", "int4", "mxfp4", "nvfp4")
# The error of rounding the activations to int8. Along a chain, such errors add in squares.
ACTIVATION_ERROR = 0.01
# MiniLM's last hidden state is off by about three times as much as each of its products.
MINILM_GROWTH = 4
# How far below float32's best logit SmolLM2's greedy tokens may be at 4 bits, on average, by kind of text.
FREE_TEXT, REPEATED_TEXT = 1.5, 0.1
# The same for weights that 4 bits hold exactly. Their logits have a deviation of 1.
RANDOM_TEXT = 0.02
RANDOM_MODELS = {
    "Qwen3-30B-A3B's shapes, 1/16 of layers and vocabulary": RandomModel("qwen3-30b-a3b"),
    "LFM2-350M's shapes": RandomModel("lfm2-350m"),
    "Qwen3.5-0.8B's shapes": RandomModel("qwen3.5-0.8b"),
}
# At 4 bits, this many weights are 100 MB.
CHAIN_LENGTH = 12
ONE_ROW = f"one row, {CHAIN_LENGTH} weights of {SIZE}x{SIZE}"
MANY_ROWS = f"128x{SIZE}x{SIZE}"
# Open MPI's own choice of algorithm is not always its fastest.
FORCED_ALGORITHM = "--mca coll ^han --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm"
MPI_ALGORITHMS = {
    "default": "",
    "recursive doubling": f"{FORCED_ALGORITHM} recursive_doubling",
    "ring": f"{FORCED_ALGORITHM} ring",
}


@dataclass
class Table:
    title: str
    peer: str
    comparisons: list[Comparison]
    extra_columns: Columns = field(default_factory=dict)
    seconds: float = 0.3  # Of timing, for each contender in each round.
    together: bool = False  # Whether rows share their rounds and files even if their peers differ.
    # Whose figures are shown beside the ratio. Those that another table gives are left out.
    figures: Literal["both", "ours", "neither"] = "both"

    def all_columns(self) -> Columns:
        return {
            "Work": lambda result: result.comparison.name,
            **({} if self.figures == "neither" else {"tilefuse": columns.ours}),
            **({self.peer: columns.peer} if self.figures == "both" else {}),
            "Ratio" if self.figures == "both" else f"Against {self.peer}": columns.ratio,
            "Middle half": columns.middle_half,
            **self.extra_columns,
        }


class TableWithoutPeer(Table):
    def all_columns(self) -> Columns:
        return {"Work": lambda result: result.comparison.name, **self.extra_columns}


def against_all(title: str, rows: list[Comparison], extra: Columns | None = None, **options: Any) -> Table:
    """A table against every peer. The chart shows the rows of such tables."""
    shared: Columns = {
        "Share of the limit": columns.share_of_limit,
        "The other peers": columns.other_peers,
    }
    return Table(title, chart.PEER_COLUMN, rows, {**shared, **(extra or {})}, **options)


def onnx_peers(recipe: Recipe, tolerance: Tolerance) -> dict[str, Contender]:
    return {"ONNX Runtime": OnnxRuntime(recipe, tolerance), "OpenVINO": OpenVino(recipe, tolerance)}


def bert_peers(recipe: Recipe, tolerance: Tolerance) -> dict[str, Contender]:
    offline = OnnxRuntime(partial(optimized_offline, recipe), tolerance)
    return {**onnx_peers(recipe, tolerance), "ONNX Runtime with its optimizer": offline}


def peak_for(recipe: Recipe, kind: str = "float32") -> Limit:
    return MultiplyLimit(partial(multiply_adds, recipe), kind)


def float32() -> Table:
    rows = []
    for m, k, n in ((256, 256, 256), (1024, 1024, 1024), (128, 4096, 4096)):
        recipe = partial(dense_layer, m, k, n)
        peers = {**onnx_peers(recipe, FLOAT32), "llama.cpp": LlamaCpp(recipe, FLOAT32)}
        name = f"matmul + bias + LeakyRelu, {m}x{k}x{n}"
        rows.append(Comparison(name, Tilefuse(recipe, FLOAT32), peers, limit=peak_for(recipe)))
    for batch, tokens in ((1, 16), (1, 128), (8, 128), (1, 512)):
        recipe = partial(minilm, batch, tokens)
        ours, peers = Tilefuse(recipe, FLOAT32), bert_peers(recipe, FLOAT32)
        rows.append(Comparison(f"MiniLM, {batch}x{tokens} tokens", ours, peers, limit=peak_for(recipe)))
    return against_all("float32", rows)


def media() -> Table:
    close = Tolerance(relative=1e-3)

    def row(name: str, recipe: Recipe) -> Comparison:
        peers = onnx_peers(recipe, close)
        return Comparison(name, Tilefuse(recipe, close), peers, limit=peak_for(recipe))

    def decoder_step(name: str, has_past: bool) -> Comparison:
        recipe = partial(media_workloads.whisper_decoder, has_past=has_past)
        branch = partial(media_workloads.branch_taken, recipe)
        peers = {"ONNX Runtime": OnnxRuntime(recipe, close), "OpenVINO": OpenVino(branch, close)}
        limit = ReadLimit(partial(operand_bytes, branch)) if has_past else peak_for(branch)
        return Comparison(name, Tilefuse(recipe, close), peers, limit=limit)

    rows = [
        row("ResNet-50, one image", partial(media_workloads.classifier, "resnet")),
        row("ViT-base, one image", partial(media_workloads.classifier, "vit")),
        row("piper, 50 phonemes", media_workloads.piper),
        row("whisper-tiny, encoder", media_workloads.whisper_encoder),
        decoder_step("whisper-tiny, decoder's first step", has_past=False),
        decoder_step("whisper-tiny, decoder's second step", has_past=True),
    ]
    return against_all("Images and speech", rows, {"Time in plain steps": columns.plain_share}, seconds=0.6)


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


def int8_activations() -> Table:
    rows = []
    for size, height, length in ((MANY_ROWS, 128, 1), (ONE_ROW, 1, CHAIN_LENGTH)):
        tolerance = Tolerance(relative=ACTIVATION_ERROR * length**0.5)
        int4, mxfp4 = (partial(chain, layer, height, length) for layer in (int4_layer, mxfp4_layer))
        # These two have no MXFP4 with int8 activations, so their int4 is the peer of both.
        in_int4: dict[str, Contender] = {
            "ONNX Runtime": OnnxRuntime(int4, tolerance),
            "OpenVINO": OpenVino(int4, tolerance, int8_activations=True),
        }
        for name, recipe, flags in (("int4", int4, ""), ("mxfp4", mxfp4, "--activations int8")):
            ours, peers = (
                Tilefuse(recipe, tolerance, flags),
                {**in_int4, "llama.cpp": LlamaCpp(recipe, tolerance)},
            )
            row = Comparison(f"{name}, int8 activations, {size}", ours, peers, limit=peak_for(int4, "int8"))
            rows.append(row if height > 1 else replace(row, limit=ReadLimit(ours.weight_bytes)))
    return against_all("4-bit weights, int8 activations", rows, together=True)


def float_activations() -> Table:
    rows = []
    for name, layer in (("mxfp4", mxfp4_layer), ("fp8", fp8_layer)):
        recipe = partial(chain, layer, 1, CHAIN_LENGTH)
        # A graph written in its own opset reaches the same kernels as the imported file.
        peer = OpenVino(recipe, FLOAT32)
        rows.append(
            Comparison(f"{name}, float activations, {ONE_ROW}", Tilefuse(recipe, FLOAT32), {"": peer})
        )
    return Table(
        "Float activations, one row", "OpenVINO", rows, {"Its kernel reads": columns.peer_weight_types}
    )


def formats() -> Table:
    recipe = partial(chain, float32_layer, 128, 1)
    rows = [
        Comparison(
            f"{name}, float activations, {MANY_ROWS}",
            Tilefuse(recipe, Tolerance(relative=error), f"--quantize {name}"),
            {"": Tilefuse(recipe, FLOAT32)},
        )
        for name, error in FORMAT_ERRORS.items()
    ]
    return Table("Float activations, many rows", "float32", rows, figures="ours")


def examples() -> Table:
    rows = []
    for name, size, error in (
        ("mxfp4_matmul", "128x256x256", 5e-4),
        ("hifloat8_matmul", "128x512x256", 1e-5),
    ):
        recipe, tolerance = partial(example, name), Tolerance(relative=error)
        peer = Tilefuse(partial(example_in_float32, name), tolerance)
        unfused = Tilefuse(recipe, tolerance, "--no-fuse")
        rows.append(Comparison(f"example {name}, {size}", Tilefuse(recipe, tolerance), {"": peer}, [unfused]))
    extra: Columns = {"Against `--no-fuse`": columns.against_beside}
    return Table("Both operands as run-time inputs", "tilefuse in float32", rows, extra)


def quantized_minilm() -> list[Table]:
    recipe, published = partial(minilm, 1, 128), partial(minilm_dynamic_int8, 1, 128)
    exact = Tilefuse(recipe, FLOAT32)

    def quantized(name: str, activations: str, more_flags: str = "") -> Tilefuse:
        error = FORMAT_ERRORS[name] + (ACTIVATION_ERROR if activations == "int8" else 0)
        flags = f"--quantize {name} --activations {activations} {more_flags}"
        return Tilefuse(recipe, Tolerance(relative=MINILM_GROWTH * error), flags)

    settings = [(name, "float") for name in FORMAT_ERRORS]
    settings += [(name, "int8") for name in INTEGER_FORMATS]
    own_rows = [
        Comparison(f"MiniLM {name}, {activations} activations", quantized(name, activations), {"": exact})
        for name, activations in settings
    ]

    # That file has one scale for a whole tensor of activations, which costs about 0.2.
    coarse = Tolerance(relative=0.3)
    peers = bert_peers(published, coarse)
    limit = peak_for(recipe, "int8")
    in_long_blocks = quantized("int8", "int8", "--block-size 128")
    peer_rows = [
        Comparison("MiniLM int8, 1x128 tokens", quantized("int8", "int8"), peers, limit=limit),
        Comparison("MiniLM int8, in blocks of 128", in_long_blocks, peers, limit=limit),
        Comparison("MiniLM dynamic int8, the peers' file", Tilefuse(published, coarse), peers, limit=limit),
    ]

    cosine: Columns = {"Cosine: lowest, mean": partial(columns.cosines, exact)}
    with_peer: Columns = {**cosine, "The peer's cosine": partial(columns.cosines, exact, of_peer=True)}
    return [
        against_all("MiniLM in int8", peer_rows, with_peer),
        Table(
            "MiniLM in each format",
            "float32",
            own_rows,
            {"Plan": columns.plan_size, **cosine},
            figures="neither",
        ),
    ]


def generation() -> list[Table]:
    def peers_for(job: Job) -> dict[str, Contender]:
        return {
            "ONNX Runtime": OnnxRuntimeGenerator(job),
            "OpenVINO": OpenVinoGenerator(job),
            "llama.cpp": LlamaCppGenerator(job, flash_attention=False),
            "llama.cpp with flash attention": LlamaCppGenerator(job, flash_attention=True),
        }

    def decode(name: str, job: Job) -> Comparison:
        ours, figure = TilefuseGenerator(job), "decode_seconds_per_token"
        limit = ReadLimit(ours.bytes_for_each_token)
        return Comparison(f"SmolLM2, {name}", ours, peers_for(job), figure=figure, limit=limit)

    def first_token(peer: str) -> Comparison:
        job = Job(partial(questions, 1), FREE_TEXT, new_tokens=1, repeat=1)
        peers = {name: one for name, one in peers_for(job).items() if name.startswith(peer)}
        name = f"SmolLM2, process start to first token, against {peer}"
        return Comparison(name, TilefuseGenerator(job), peers, figure="whole_seconds")

    one, eight = (Job(partial(questions, count), FREE_TEXT, new_tokens=64, repeat=2) for count in (1, 8))
    prompt_only = Job(partial(prose, 128), REPEATED_TEXT, new_tokens=1, repeat=3)
    rows = [
        Comparison(
            "SmolLM2, prefill of 128 tokens",
            TilefuseGenerator(prompt_only),
            peers_for(prompt_only),
            figure="prefill_seconds_per_token",
            limit=MultiplyLimit(multiply_adds_for_each_token, "int8"),
        ),
        decode("decode at short context", one),
        # So long a prompt is warm-up enough.
        decode("decode after 2048 tokens", Job(partial(prose, 2048), REPEATED_TEXT, new_tokens=64, repeat=1)),
        first_token("ONNX Runtime"),
        first_token("llama.cpp"),
    ]
    batch = Comparison(
        "SmolLM2, decode of 8 sequences",
        TilefuseGenerator(eight),
        {"": TilefuseGenerator(one)},
        figure="decode_seconds_per_token",
    )
    memory: Columns = {"Peak memory": columns.peak_memory}
    return [
        against_all("Generation in int4, with int8 activations", rows, memory, together=True),
        Table("Generation in a batch", "one sequence", [batch], memory, figures="ours"),
    ]


def experts_and_hybrids() -> list[Table]:
    def row(name: str, model: RandomModel, phase: str, job: Job, limit: Limit | None = None) -> Comparison:
        peers = {
            "llama.cpp": LlamaCppOnCheckpoint(job, model, flash_attention=False),
            "llama.cpp with flash attention": LlamaCppOnCheckpoint(job, model, flash_attention=True),
        }
        ours, figure = TilefuseOnCheckpoint(job, model), f"{phase}_seconds_per_token"
        return Comparison(f"{name}, {phase}", ours, peers, figure=figure, limit=limit)

    rows, compilations = [], []
    for name, model in RANDOM_MODELS.items():
        prefill = Job(partial(random_prompt, model, 512), RANDOM_TEXT, new_tokens=1, repeat=2)
        decode = Job(partial(random_prompt, model, 16), RANDOM_TEXT, new_tokens=64, repeat=2)
        rows.append(row(name, model, "prefill", prefill))
        rows.append(row(name, model, "decode", decode, ReadLimit(partial(active_bytes, model))))
        compilations.append(Comparison(f"{name}, compiling", CompilingCheckpoint(model), {}))

    def megabytes(figure: str, result: Result) -> str:
        return f"{result.reports[result.comparison.ours][0][figure] / 1e6:.0f} MB"

    costs: Columns = {
        "Time": columns.ours,
        "Checkpoint": partial(megabytes, "checkpoint_bytes"),
        "Plan": partial(megabytes, "plan_bytes"),
        "Peak anonymous memory": partial(megabytes, "peak_bytes"),
        "Beyond the plan": partial(megabytes, "excess_bytes"),
    }
    return [
        against_all("Experts and hybrids, with random weights in int4", rows),
        TableWithoutPeer("Compiling a checkpoint to int4", "", compilations, costs),
    ]


def tensor_parallel() -> Table:
    rows = []
    for height, threads, name in (
        (128, 1, "128 rows, 2 ranks against 1 thread"),
        (1, 2, "one row, 2 ranks against 2 threads"),
    ):
        recipe = partial(mlp, height, 2048, 8192)
        ours, peer = (
            TwoRanks(recipe, FLOAT32, "--tensor-parallel 2"),
            OneRank(recipe, FLOAT32, threads=threads),
        )
        rows.append(Comparison(f"MLP 2048-8192-2048, {name}", ours, {"": peer}))
    extra: Columns = {"Share that each rank reads": columns.share_read}
    return Table("Tensor parallelism, on MPI ranks of one thread", "One rank", rows, extra, seconds=0.6)


def overlap() -> Table:
    m, k, n = 512, 2048, 2048
    # On two ranks as well, since busy cores may slow each other.
    compute = TwoRanks(partial(product, m, k, n), FLOAT32, launcher=TwoHosts())
    rate = partial(rate_to_match, compute)
    on_link = partial(TwoRanks, tolerance=FLOAT32, launcher=TwoHosts(rate))
    recipe, transfer = partial(product, m, k, n, summed=True), on_link(partial(all_reduce, m * n))
    row = Comparison(
        f"matmul + all-reduce, {m}x{k}x{n}, 2 ranks on a slow link",
        on_link(recipe),
        {"": on_link(recipe, flags="--no-fuse")},
        [compute, transfer],
    )
    extra: Columns = {
        "Matmul alone": partial(columns.typical_figure, contender=compute),
        "All-reduce alone": partial(columns.typical_figure, contender=transfer),
        "Link": partial(columns.link_rate, rate),
    }
    return Table("Transfer that overlaps compute", "`--no-fuse`", [row], extra, seconds=1)


def all_reduces() -> Table:
    def row(name: str, size: int, launcher: Launcher) -> Comparison:
        ours = TwoRanks(partial(all_reduce, size // 4), FLOAT32, launcher=launcher, replay=True)
        peers = {
            setting: AllReduceProbe(size, launcher, options) for setting, options in MPI_ALGORITHMS.items()
        }
        return Comparison(f"replayed all-reduce, {name}", ours, peers)

    rows = [
        row("4 KB, 2 ranks on one host", 4 << 10, OneHost()),
        row("4 KB, 2 ranks over TCP", 4 << 10, TwoHosts()),
        row("16 MB, 2 ranks over TCP", 16 << 20, TwoHosts()),
    ]
    return Table(
        "All-reduce of float32", "`MPI_Allreduce` at its best", rows, {"Throughput": columns.throughput}
    )


TABLES = [
    float32(),
    int8_activations(),
    *quantized_minilm(),
    *generation(),
    *experts_and_hybrids(),
    media(),
    growth(),
    loading(),
    float_activations(),
    formats(),
    examples(),
    *embedding(),
    compiling(),
    tensor_parallel(),
    overlap(),
    all_reduces(),
]
