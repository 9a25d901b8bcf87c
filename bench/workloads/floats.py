"""The float models that are measured, with their inputs and the results to expect."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench.workers.timing import Array
from models.fetch import MINILM, fetch_model


@dataclass
class Workload:
    model: Path
    inputs: list[str]  # The values of `-i`: one .npz file, or NAME=FILE for each input.
    expected: Array
    output: str = "output"  # Its name, if there are others after it.


# Makes its files in the folder that it is given.
Recipe = Callable[[Path], Workload]


def save_inputs(inputs: dict[str, Array], folder: Path) -> list[str]:
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    return [str(folder / "inputs.npz")]


def from_x_to_y(
    nodes: list[onnx.NodeProto],
    weights: dict[str, Array],
    x: Array,
    y: Array,
    opsets: dict[str, int],
    folder: Path,
) -> Workload:
    graph = helper.make_graph(
        nodes,
        "workload",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, y.shape)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    ir_version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=ir_version), folder / "model.onnx")
    return Workload(folder / "model.onnx", save_inputs({"x": x}, folder), y)


def dense_layer(rows: int, depth: int, columns: int, folder: Path) -> Workload:
    random = np.random.default_rng(0)
    weight = random.standard_normal((depth, columns), np.float32) / np.float32(np.sqrt(depth))
    bias = random.standard_normal(columns, np.float32)
    x = random.standard_normal((rows, depth), np.float32)
    nodes = [
        helper.make_node("MatMul", ["x", "weight"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["biased"]),
        helper.make_node("LeakyRelu", ["biased"], ["y"]),
    ]
    biased = x @ weight + bias
    y = np.maximum(biased, 0.01 * biased)
    return from_x_to_y(nodes, {"weight": weight, "bias": bias}, x, y, {"": 17}, folder)


def minilm(batch: int, tokens: int, folder: Path) -> Workload:
    import onnxruntime

    ids = np.random.default_rng(0).integers(1000, 30000, (batch, tokens))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    model = fetch_model(MINILM)
    (expected,) = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, inputs)
    return Workload(model, save_inputs(inputs, folder), expected)


def optimized_offline(bert: Recipe, folder: Path) -> Workload:
    """ONNX Runtime's offline optimizer finds attention fusions that a session alone does not."""
    from onnxruntime.transformers.optimizer import optimize_model

    # It would warn of any file that PyTorch did not write, such as a quantized one.
    logging.getLogger(optimize_model.__module__).setLevel(logging.ERROR)
    workload, optimized = bert(folder), folder / "optimized.onnx"
    optimize_model(str(workload.model), model_type="bert", opt_level=0).save_model_to_file(str(optimized))
    return replace(workload, model=optimized)
