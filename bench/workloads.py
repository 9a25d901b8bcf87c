"""The models and inputs that are measured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.fetch import MINILM, fetch_model


@dataclass
class Workload:
    model: Path
    inputs: Path  # An .npz file.
    is_bert: bool = False


def minilm(batch: int, tokens: int, folder: Path) -> Workload:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, tokens))
    inputs = folder / "inputs.npz"
    np.savez(inputs, input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    return Workload(fetch_model(MINILM), inputs, is_bert=True)


def dense_layer(rows: int, depth: int, columns: int, folder: Path) -> Workload:
    random = np.random.default_rng(0)
    weight = random.standard_normal((depth, columns), np.float32) / np.float32(np.sqrt(depth))
    bias = random.standard_normal(columns, np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "weight"], ["product"]),
            helper.make_node("Add", ["product", "bias"], ["biased"]),
            helper.make_node("LeakyRelu", ["biased"], ["y"]),
        ],
        "dense_layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, depth])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [rows, columns])],
        [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")],
    )
    workload = Workload(folder / "model.onnx", folder / "inputs.npz")
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), workload.model
    )
    np.savez(workload.inputs, x=random.standard_normal((rows, depth), np.float32))
    return workload


# Loading and memory are reported for this one.
MAIN_WORKLOAD = "MiniLM, 1x128 tokens"

# Each makes its files in the folder that it is given.
WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "MiniLM, 1x16 tokens": partial(minilm, 1, 16),
    MAIN_WORKLOAD: partial(minilm, 1, 128),
    "MiniLM, 8x128 tokens": partial(minilm, 8, 128),
    "MiniLM, 1x512 tokens": partial(minilm, 1, 512),
    "matmul + bias + LeakyRelu, 256x256x256": partial(dense_layer, 256, 256, 256),
    "matmul + bias + LeakyRelu, 1024x1024x1024": partial(dense_layer, 1024, 1024, 1024),
    "matmul + bias + LeakyRelu, 128x4096x4096": partial(dense_layer, 128, 4096, 4096),
}
