"""Every comparison that is measured, in the tables that show them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from bench import columns, media_workloads
from bench.collective_workloads import all_reduce, mlp, product
from bench.comparison import Comparison, Result
from bench.compiling import Compiling
from bench.contenders import OnnxRuntime, OpenVino, ReadProbe, Runtime, Tilefuse, Tolerance
from bench.embedding import CppCall, InOnnxRuntime, PythonCall, least_work
from bench.generators import (
    Generator,
    Job,
    LlamaCppGenerator,
    OnnxRuntimeGenerator,
    TilefuseGenerator,
    prose,
    questions,
)
from bench.quantized_workloads import (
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
from bench.ranks import AllReduceProbe, Launcher, OneHost, OneRank, TwoHosts, TwoRanks, rate_to_match
from bench.workloads import Recipe, dense_layer, minilm, optimized_offline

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

    def all_columns(self) -> Columns:
        return {
            "Work": lambda result: result.comparison.name,
            "tilefuse": columns.ours,
            self.peer: columns.peer,
            "Ratio": columns.ratio,
            "Middle half": columns.middle_half,
            **self.extra_columns,
        }


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def bert_peers(recipe: Recipe, tolerance: Tolerance) -> dict[str, Runtime]:
    return {
        "as exported": OnnxRuntime(recipe, tolerance),
        "optimized offline": OnnxRuntime(partial(optimized_offline, recipe), tolerance),
    }


def float32() -> Table:
    rows = []
    for batch, tokens in ((1, 16), (1, 128), (8, 128), (1, 512)):
        recipe = partial(minilm, batch, tokens)
        rows.append(
            Comparison(
                f"MiniLM, {batch}x{tokens} tokens", Tilefuse(recipe, FLOAT32), bert_peers(recipe, FLOAT32)
            )
        )
    for m, k, n in ((256, 256, 256), (1024, 1024, 1024), (128, 4096, 4096)):
        recipe = partial(dense_layer, m, k, n)
        name = f"matmul + bias + LeakyRelu, {m}x{k}x{n}"
        rows.append(
            Comparison(name, Tilefuse(recipe, FLOAT32), {"as exported": OnnxRuntime(recipe, FLOAT32)})
        )
    main = rows[1]
    rows.append(Comparison("MiniLM, file to ready session", main.ours, main.peers, figure="load_seconds"))
    rows.append(Comparison(f"{main.name}, peak memory", main.ours, main.peers, figure="peak_memory_bytes"))
    extra: Columns = {"Against its other setting": columns.other_settings}
    return Table("float32", "ONNX Runtime at its best", rows, extra, seconds=0.6)


def media() -> Table:
    recipes: dict[str, Recipe] = {
        "ResNet-50, one image": partial(media_workloads.classifier, "resnet"),
        "ViT-base, one image": partial(media_workloads.classifier, "vit"),
        "piper, 50 phonemes": media_workloads.piper,
        "whisper-tiny, encoder": media_workloads.whisper_encoder,
        "whisper-tiny, decoder's first step": partial(media_workloads.whisper_decoder, has_past=False),
        "whisper-tiny, decoder's second step": partial(media_workloads.whisper_decoder, has_past=True),
    }
    close = Tolerance(relative=1e-3)
    rows = [
        Comparison(name, Tilefuse(recipe, close), {"as exported": OnnxRuntime(recipe, close)})
        for name, recipe in recipes.items()
    ]
    return Table(
        "Images and speech", "ONNX Runtime", rows, {"Time in plain steps": columns.plain_share}, seconds=1
    )


def embedding() -> list[Table]:
    ours, theirs = (PythonCall(least_work, FLOAT32, package) for package in ("tilefuse", "onnxruntime"))
    calls = [
        Comparison("warm call from C++", CppCall("tilefuse"), {"C++": CppCall("onnxruntime")}),
        Comparison("warm call from Python", ours, {"Python": theirs}),
    ]
    recipe = partial(minilm, 1, 128)
    hosted = Comparison(
        "plugin, MiniLM at 1x128 tokens",
        InOnnxRuntime(recipe, FLOAT32),
        {"alone": Tilefuse(recipe, FLOAT32)},
        [OnnxRuntime(partial(optimized_offline, recipe), FLOAT32)],
    )
    extra: Columns = {"Against ONNX Runtime at its best": columns.against_beside}
    return [
        Table("The cost of a call", "ONNX Runtime", calls),
        Table("Inside ONNX Runtime", "tilefuse alone", [hosted], extra, seconds=0.6),
    ]


def compiling() -> Table:
    small, large = Compiling(7_000), Compiling(70_000)
    rows = [
        Comparison(f"compiling an encoder, {name}", small, {"large": large}, figure=figure)
        for name, figure in (("time", "load_seconds"), ("peak memory", "peak_memory_bytes"))
    ]
    return Table("Compiling 7,000 nodes", "70,000 nodes", rows)


def int8_activations() -> Table:
    rows = []
    for size, height, length in ((MANY_ROWS, 128, 1), (ONE_ROW, 1, CHAIN_LENGTH)):
        tolerance = Tolerance(relative=ACTIVATION_ERROR * length**0.5)
        int4, mxfp4 = (partial(chain, layer, height, length) for layer in (int4_layer, mxfp4_layer))
        # It has no MXFP4, so int4 is the peer of both.
        peer = OnnxRuntime(int4, tolerance)
        for name, recipe, flags in (("int4", int4, ""), ("mxfp4", mxfp4, "--activations int8")):
            ours = Tilefuse(recipe, tolerance, flags)
            probes = [ReadProbe(ours)] if height == 1 else []
            rows.append(Comparison(f"{name}, int8 activations, {size}", ours, {"int4": peer}, probes))
    extra: Columns = {"Share of read bandwidth": columns.share_of_bandwidth}
    return Table("4-bit weights, int8 activations", "ONNX Runtime's MatMulNBits", rows, extra)


def float_activations() -> Table:
    rows = []
    for name, layer in (("mxfp4", mxfp4_layer), ("fp8", fp8_layer)):
        recipe = partial(chain, layer, 1, CHAIN_LENGTH)
        # A graph written in its own opset reaches the same kernels as the imported file.
        peer = OpenVino(recipe, FLOAT32)
        rows.append(
            Comparison(f"{name}, float activations, {ONE_ROW}", Tilefuse(recipe, FLOAT32), {"imported": peer})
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
            {"float32": Tilefuse(recipe, FLOAT32)},
        )
        for name, error in FORMAT_ERRORS.items()
    ]
    return Table("Float activations, many rows", "tilefuse in float32", rows)


def examples() -> Table:
    rows = []
    for name, size, error in (
        ("mxfp4_matmul", "128x256x256", 5e-4),
        ("hifloat8_matmul", "128x512x256", 1e-5),
    ):
        recipe, tolerance = partial(example, name), Tolerance(relative=error)
        peer = Tilefuse(partial(example_in_float32, name), tolerance)
        unfused = Tilefuse(recipe, tolerance, "--no-fuse")
        rows.append(
            Comparison(f"example {name}, {size}", Tilefuse(recipe, tolerance), {"float32": peer}, [unfused])
        )
    extra: Columns = {"Against `--no-fuse`": columns.against_beside}
    return Table("Both operands as run-time inputs", "tilefuse in float32", rows, extra)


def quantized_minilm() -> list[Table]:
    recipe, published = partial(minilm, 1, 128), partial(minilm_dynamic_int8, 1, 128)
    exact = Tilefuse(recipe, FLOAT32)

    def quantized(name: str, activations: str) -> Tilefuse:
        error = FORMAT_ERRORS[name] + (ACTIVATION_ERROR if activations == "int8" else 0)
        flags = f"--quantize {name} --activations {activations}"
        return Tilefuse(recipe, Tolerance(relative=MINILM_GROWTH * error), flags)

    settings = [(name, "float") for name in FORMAT_ERRORS]
    settings += [(name, "int8") for name in INTEGER_FORMATS]
    own_rows = [Comparison("MiniLM unquantized", exact, {"float32": exact})]
    own_rows += [
        Comparison(
            f"MiniLM {name}, {activations} activations", quantized(name, activations), {"float32": exact}
        )
        for name, activations in settings
    ]

    # That file has one scale for a whole tensor of activations, which costs about 0.2.
    coarse = Tolerance(relative=0.3)
    peers = bert_peers(published, coarse)
    peer_rows = [
        Comparison("MiniLM int8 against dynamic int8", quantized("int8", "int8"), peers),
        Comparison("MiniLM dynamic int8, the same file", Tilefuse(published, coarse), peers),
    ]

    extra: Columns = {"Plan": columns.plan_size, "Cosine: lowest, mean": partial(columns.cosines, exact)}
    with_peer: Columns = {**extra, "Its cosine": partial(columns.cosines, exact, of_peer=True)}
    return [
        Table("MiniLM in each format, 1x128 tokens", "tilefuse in float32", own_rows, extra),
        Table("MiniLM in int8, 1x128 tokens", "ONNX Runtime at its best", peer_rows, with_peer),
    ]


def generation() -> Table:
    def against_peers(name: str, job: Job, figure: str) -> Comparison:
        peers: dict[str, Generator] = {
            "ONNX Runtime": OnnxRuntimeGenerator(job),
            "llama.cpp": LlamaCppGenerator(job, flash_attention=False),
            "llama.cpp with flash attention": LlamaCppGenerator(job, flash_attention=True),
        }
        return Comparison(f"SmolLM2, {name}", TilefuseGenerator(job), peers, figure=figure)

    decode, prefill = "decode_seconds_per_token", "prefill_seconds_per_token"
    one, eight = (Job(partial(questions, count), FREE_TEXT, new_tokens=64, repeat=2) for count in (1, 8))
    # So long a prompt is warm-up enough.
    long = Job(partial(prose, 2048), REPEATED_TEXT, new_tokens=64, repeat=1)
    prompt_only = Job(partial(prose, 128), REPEATED_TEXT, new_tokens=1, repeat=3)
    rows = [
        against_peers("decode at short context", one, decode),
        against_peers("decode after 2048 tokens", long, decode),
        against_peers("prefill of 128 tokens", prompt_only, prefill),
        Comparison(
            "SmolLM2, decode of 8 sequences against tilefuse with one",
            TilefuseGenerator(eight),
            {"one sequence": TilefuseGenerator(one)},
            figure=decode,
        ),
    ]
    extra: Columns = {
        "The other peers": columns.other_peers,
        f"Peak memory, of plan + cache + {columns.SPARE_MEGABYTES} MB": columns.memory_against_allowance,
    }
    return Table("Generation in int4, with int8 activations", "The fastest peer", rows, extra, together=True)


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
        rows.append(Comparison(f"MLP 2048-8192-2048, {name}", ours, {"not sharded": peer}))
    extra: Columns = {"Weights that each rank touches": columns.weights_touched}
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
        {"not fused": on_link(recipe, flags="--no-fuse")},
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
    media(),
    *embedding(),
    compiling(),
    int8_activations(),
    float_activations(),
    formats(),
    examples(),
    *quantized_minilm(),
    generation(),
    tensor_parallel(),
    overlap(),
    all_reduces(),
]
