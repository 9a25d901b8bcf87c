"""The tables of matmuls and of MiniLM with quantized weights."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from bench.comparison import Comparison
from bench.contenders import Contender, LlamaCpp, OnnxRuntime, OpenVino, Tilefuse, Tolerance
from bench.limits import ReadLimit
from bench.report import columns
from bench.tables.floats import bert_peers, peak_for
from bench.tables.table import FLOAT32, Columns, Table, against_all
from bench.workloads.floats import minilm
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
# At 4 bits, this many weights are 100 MB.
CHAIN_LENGTH = 12
ONE_ROW = f"one row, {CHAIN_LENGTH} weights of {SIZE}x{SIZE}"
MANY_ROWS = f"128x{SIZE}x{SIZE}"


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
