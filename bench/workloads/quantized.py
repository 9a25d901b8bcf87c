"""The quantized models that are measured, with their inputs and the results to expect."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu
from numpy.random import Generator
from onnx import TensorProto, helper

from bench.workers.timing import Array
from bench.workloads.floats import Workload, from_x_to_y, minilm, save_inputs
from models.example_inputs import EXAMPLES
from models.fetch import MINILM, fetch_model

MODELS = Path(__file__).resolve().parents[2] / "models"
SIZE = 4096  # K and N.
BLOCK = 32
SPREAD = SIZE**-0.5  # Weights of this size keep a chain's values of order 1.


@dataclass
class Layer:
    nodes: list[onnx.NodeProto]
    weights: dict[str, Array]
    matrix: Array  # The decoded weight, K by N.
    opsets: dict[str, int]


# Takes the names of the layer's input and output.
LayerMaker = Callable[[Generator, str, str], Layer]


def draw_codes(random: Generator, encode: Callable[[Array], Array]) -> tuple[Array, Array]:
    """An encoded normal matrix, and its codes' values. Drawing from a pool spares encoding each element."""
    pool = encode(random.standard_normal(1 << 16))
    picks = random.integers(len(pool), size=(SIZE, SIZE), dtype=np.uint16)
    return pool[picks], pool.astype(np.float32)[picks]


def int4_layer(random: Generator, x: str, y: str) -> Layer:
    """ONNX Runtime's own form, which asks for int8 activations."""
    codes, values = draw_codes(random, lambda normal: np.rint(3 * normal).clip(-7, 7).astype(np.int8))
    scale = (random.uniform(0.5, 1.5, (SIZE, SIZE // BLOCK)) * SPREAD / 3).astype(np.float32)
    nibbles = (codes + 8).view(np.uint8).reshape(SIZE, -1, BLOCK)
    weights = {f"{y}_codes": nibbles[..., ::2] | nibbles[..., 1::2] << 4, f"{y}_scale": scale.ravel()}
    node = helper.make_node("MatMulNBits", [x, *weights], [y], domain="com.microsoft")
    attributes = {"K": SIZE, "N": SIZE, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
    node.attribute.extend(helper.make_attribute(*entry) for entry in attributes.items())
    return Layer([node], weights, (values * scale.repeat(BLOCK, axis=1)).T, {"": 21, "com.microsoft": 1})


def dequantizing_layer(
    x: str, y: str, codes: Array, scale: Array, matrix: Array, axis: int, block: int
) -> Layer:
    weights = {f"{y}_codes": codes, f"{y}_scale": scale}
    nodes = [
        helper.make_node(
            "DequantizeLinear",
            list(weights),
            [f"{y}_weight"],
            axis=axis,
            block_size=block,
            output_dtype=TensorProto.FLOAT,
        ),
        helper.make_node("MatMul", [x, f"{y}_weight"], [y]),
    ]
    return Layer(nodes, weights, matrix, {"": 24})


def mxfp4_layer(random: Generator, x: str, y: str) -> Layer:
    codes, values = draw_codes(random, lambda normal: (2 * normal).astype(float4_e2m1fn))
    # These odds give the factor a mean square of 1.
    factor = random.choice([0.5, 1, 2], (SIZE // BLOCK, SIZE), p=[0.4, 0.5, 0.1])
    scale = (factor * SPREAD / 2).astype(float8_e8m0fnu)
    matrix = values * scale.astype(np.float32).repeat(BLOCK, axis=0)
    return dequantizing_layer(x, y, codes, scale, matrix, axis=0, block=BLOCK)


def fp8_layer(random: Generator, x: str, y: str) -> Layer:
    codes, values = draw_codes(random, lambda normal: (64 * normal).astype(float8_e4m3fn))
    scale = (random.uniform(0.5, 1.5, SIZE) * SPREAD / 64).astype(np.float32)
    return dequantizing_layer(x, y, codes, scale, values * scale, axis=1, block=0)


def chain(make_layer: LayerMaker, rows: int, length: int, folder: Path) -> Workload:
    """Each matmul reads the last one's result, so that no runtime can merge them."""
    random = np.random.default_rng(0)
    x = y = random.standard_normal((rows, SIZE), np.float32)
    names = ["x", *(f"y{i}" for i in range(1, length)), "y"]
    nodes, weights, opsets = [], {}, {}
    for source, result in zip(names, names[1:]):
        layer = make_layer(random, source, result)
        nodes += layer.nodes
        weights.update(layer.weights)
        opsets.update(layer.opsets)
        y = y @ layer.matrix
    return from_x_to_y(nodes, weights, x, y, opsets, folder)


def float32_layer(random: Generator, x: str, y: str) -> Layer:
    """For `--quantize` to work on."""
    matrix = random.standard_normal((SIZE, SIZE), np.float32) * np.float32(SPREAD)
    return Layer(
        [helper.make_node("MatMul", [x, f"{y}_weight"], [y])], {f"{y}_weight": matrix}, matrix, {"": 17}
    )


def example(name: str, folder: Path) -> Workload:
    inputs = EXAMPLES[name]()
    files = [f"{input_name}={file}" for input_name, file in inputs.save(folder).items()]
    return Workload(MODELS / f"{name}.onnxtxt", files, inputs.expected())


def example_in_float32(name: str, folder: Path) -> Workload:
    """The same graph, but it is given the results of its two dequantizations as inputs."""
    inputs = EXAMPLES[name]()
    model = onnx.parser.parse_model((MODELS / f"{name}.onnxtxt").read_text())
    del model.graph.node[:2], model.graph.input[:]
    for input_name, value in inputs.decoded.items():
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(input_name, element, value.shape))
    onnx.save(model, folder / "model.onnx")
    return Workload(folder / "model.onnx", save_inputs(inputs.decoded, folder), inputs.expected())


def minilm_dynamic_int8(batch: int, tokens: int, folder: Path) -> Workload:
    """The file that ONNX Runtime's dynamic quantizer made. The expected result is still float32's."""
    return replace(minilm(batch, tokens, folder), model=fetch_model(MINILM, "onnx/model_quantized.onnx"))
