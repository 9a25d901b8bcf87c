"""Writes ResNet-50 or ViT-base as ONNX, in plain operators and without PyTorch, and prints where it is.

./dev exec python -m models.vision resnet build/resnet
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from models.fetch import fetch_file

RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
SIDE = 224


class Classifier:
    """A graph from `pixel_values` to `logits`, whose weights are named as in the checkpoint."""

    def __init__(self, repository: str) -> None:
        self.config = json.loads(fetch_file(repository, "config.json").read_text())
        self.weights = load_file(fetch_file(repository, "model.safetensors"))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, name: str, value: NDArray[Any]) -> str:
        self.constants.append(numpy_helper.from_array(value, name))
        return name

    def parameters(self, layer: str, *names: str) -> list[str]:
        return [self.constant(f"{layer}.{name}", self.weights[f"{layer}.{name}"]) for name in names]

    def node(self, operator: str, name: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name], name, None, None, None, **attributes))
        return name

    def reshape(self, name: str, x: str, *shape: int) -> str:
        return self.node("Reshape", name, x, self.constant(f"{name}.shape", np.array(shape)))

    def dense(self, layer: str, x: str) -> str:
        weight = self.constant(f"{layer}.weight", self.weights[f"{layer}.weight"].T)
        return self.node(
            "Add", layer, self.node("MatMul", f"{layer}.product", x, weight), *self.parameters(layer, "bias")
        )

    def save(self, logits: str, folder: Path, height: int | str, width: int | str) -> Path:
        self.node("Identity", "logits", logits)
        pixels = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, height, width])
        output = helper.make_tensor_value_info(
            "logits", TensorProto.FLOAT, ["batch", len(self.config["id2label"])]
        )
        graph = helper.make_graph(self.nodes, "classifier", [pixels], [output], self.constants)
        folder.mkdir(parents=True, exist_ok=True)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(model, folder / "model.onnx")
        return folder / "model.onnx"


def export_resnet(folder: Path) -> Path:
    net = Classifier(RESNET)

    def convolve(layer: str, x: str, stride: int = 1, *, activates: bool = True) -> str:
        pads = [net.weights[f"{layer}.convolution.weight"].shape[-1] // 2] * 4
        weight = net.parameters(f"{layer}.convolution", "weight")
        x = net.node("Conv", f"{layer}.convolution", x, *weight, strides=[stride] * 2, pads=pads)
        statistics = net.parameters(f"{layer}.normalization", "weight", "bias", "running_mean", "running_var")
        x = net.node("BatchNormalization", f"{layer}.normalization", x, *statistics)
        return net.node("Relu", f"{layer}.activation", x) if activates else x

    x = convolve("resnet.embedder.embedder", "pixel_values", 2)
    x = net.node("MaxPool", "resnet.embedder.pooler", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(net.config["depths"]):
        for index in range(depth):
            block, stride = (
                f"resnet.encoder.stages.{stage}.layers.{index}",
                2 if stage > 0 and index == 0 else 1,
            )
            y = convolve(f"{block}.layer.1", convolve(f"{block}.layer.0", x), stride)
            y = convolve(f"{block}.layer.2", y, activates=False)
            shortcut = convolve(f"{block}.shortcut", x, stride, activates=False) if index == 0 else x
            x = net.node("Relu", block, net.node("Add", f"{block}.sum", y, shortcut))
    x = net.node("Flatten", "classifier.0", net.node("GlobalAveragePool", "resnet.pooler", x))
    return net.save(net.dense("classifier.1", x), folder, "height", "width")


def export_vit(folder: Path) -> Path:
    net = Classifier(VIT)
    width, heads, patch = (net.config[key] for key in ("hidden_size", "num_attention_heads", "patch_size"))
    scale = net.constant("scale", np.array((width // heads) ** -0.5, np.float32))
    one, half, root = (net.constant(f"gelu.{x:.2f}", np.array(x, np.float32)) for x in (1, 0.5, np.sqrt(2)))

    def normalize(layer: str, x: str) -> str:
        parameters = net.parameters(layer, "weight", "bias")
        return net.node("LayerNormalization", layer, x, *parameters, epsilon=net.config["layer_norm_eps"])

    def attend(layer: str, x: str) -> str:
        def by_head(part: str, order: list[int]) -> str:
            split = net.reshape(f"{layer}.{part}.split", net.dense(f"{layer}.{part}", x), 0, 0, heads, -1)
            return net.node("Transpose", f"{layer}.{part}.heads", split, perm=order)

        scores = net.node(
            "MatMul", f"{layer}.scores", by_head("query", [0, 2, 1, 3]), by_head("key", [0, 2, 3, 1])
        )
        weights = net.node("Softmax", f"{layer}.softmax", net.node("Mul", f"{layer}.scaled", scores, scale))
        context = net.node("MatMul", f"{layer}.context", weights, by_head("value", [0, 2, 1, 3]))
        return net.reshape(
            layer, net.node("Transpose", f"{layer}.tokens", context, perm=[0, 2, 1, 3]), 0, 0, width
        )

    def gelu(layer: str, x: str) -> str:
        erf = net.node("Erf", f"{layer}.erf", net.node("Div", f"{layer}.div", x, root))
        return net.node(
            "Mul", layer, net.node("Mul", f"{layer}.mul", x, net.node("Add", f"{layer}.add", erf, one)), half
        )

    layer = "vit.embeddings.patch_embeddings.projection"
    x = net.node("Conv", layer, "pixel_values", *net.parameters(layer, "weight", "bias"), strides=[patch] * 2)
    x = net.node("Transpose", "patches", net.reshape("flat_patches", x, 0, 0, -1), perm=[0, 2, 1])
    batch = net.node("Shape", "batch_size", "pixel_values", end=1)
    shape = net.node("Concat", "token_shape", batch, net.constant("ones", np.array([1, 1])), axis=0)
    token = net.node("Expand", "class_token", *net.parameters("vit.embeddings", "cls_token"), shape)
    x = net.node("Concat", "tokens", token, x, axis=1)
    x = net.node("Add", "vit.embeddings", x, *net.parameters("vit.embeddings", "position_embeddings"))
    for index in range(net.config["num_hidden_layers"]):
        layer = f"vit.encoder.layer.{index}"
        y = attend(f"{layer}.attention.attention", normalize(f"{layer}.layernorm_before", x))
        x = net.node("Add", f"{layer}.attention", net.dense(f"{layer}.attention.output.dense", y), x)
        y = net.dense(f"{layer}.intermediate.dense", normalize(f"{layer}.layernorm_after", x))
        x = net.node("Add", layer, net.dense(f"{layer}.output.dense", gelu(f"{layer}.gelu", y)), x)
    x = net.node("Gather", "first", normalize("vit.layernorm", x), net.constant("zero", np.array(0)), axis=1)
    return net.save(net.dense("classifier", x), folder, SIDE, SIDE)


EXPORTS: dict[str, Callable[[Path], Path]] = {"resnet": export_resnet, "vit": export_vit}


def example_images(batch: int = 1, height: int = SIDE, width: int = SIDE) -> dict[str, NDArray[Any]]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, height, width), np.float32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=EXPORTS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(EXPORTS[arguments.model](arguments.folder))


if __name__ == "__main__":
    main()
