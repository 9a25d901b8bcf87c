"""Writes the zoo. Each model is a folder with model.onnx, and its inputs in feed.npz."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bench.workers.timing import Array
from bench.zoo.layers import Network
from bench.zoo.networks import NETWORKS
from models.fetch import MINILM, fetch_file
from tools.environment import CLIENTS

Feed = dict[str, Array]
# Writes a model to a path, and gives its inputs.
Maker = Callable[[Path], Feed]


def noise(*shape: int) -> Array:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def page(side: int) -> Array:
    """Lines of text. In noise a detector finds none, and its output is then all rounding error."""
    import cv2

    image = np.full((side, side), 255, np.uint8)
    for top in range(60, side, 60):
        cv2.putText(image, f"Line at {top} of {side}", (20, top), cv2.FONT_HERSHEY_SIMPLEX, 1, 0, 2)
    return np.tile(image / np.float32(127.5) - 1, (1, 3, 1, 1))


def network(name: str, path: Path) -> Feed:
    build, shape = NETWORKS[name]
    net = Network(*shape)
    onnx.save(net.model(build(net)), path)
    return {"x": noise(*net.shape)}


def statically_quantized(name: str, form: str, path: Path) -> Feed:
    """By ONNX Runtime's quantizer, with the unsigned activations that it is fastest on."""
    from onnxruntime import quantization

    feed = network(name, path)

    class Once:
        feeds = iter([feed])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    quantization.quantize_static(
        path,
        path,
        Once(),
        quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return feed


def dynamically_quantized(name: str, path: Path) -> Feed:
    from onnxruntime.quantization import quantize_dynamic

    feed = network(name, path)
    quantize_dynamic(path, path)
    return feed


def minilm(file: str, path: Path) -> Feed:
    shutil.copyfile(fetch_file(MINILM, f"onnx/{file}"), path)
    tokens = np.random.default_rng(1).integers(1000, 20000, (1, 128))
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def packaged(pattern: str, feed: Callable[[], Feed], path: Path) -> Feed:
    """A trained model, from the package that its makers publish."""
    shutil.copyfile(min(CLIENTS.glob(pattern)), path)
    return feed()


def trees(kind: str, rows: int, path: Path) -> Feed:
    from skl2onnx import to_onnx
    from sklearn import ensemble

    x = noise(1000, 20)
    y = np.sin(x[:, :8] * x[:, 8:16]).sum(1)
    estimator = getattr(ensemble, kind)(
        n_estimators=100, max_depth=8 if "Forest" in kind else 3, random_state=0
    )
    onnx.save(to_onnx(estimator.fit(x, y), x[:1]), path)
    return {"X": x[:rows]}


MAKERS: dict[str, Maker] = {
    **{name: partial(network, name) for name in NETWORKS},
    **{
        f"{name}_{form.lower()}": partial(statically_quantized, name, form)
        for name in ("resnet18", "resnet50", "mobilenet_v2")
        for form in ("QDQ", "QOperator")
    },
    "lstm_int8": partial(dynamically_quantized, "lstm"),
    "minilm": partial(minilm, "model.onnx"),
    "minilm_int8": partial(minilm, "model_quantized.onnx"),
    "ocr_detection": partial(packaged, "rapidocr*/models/*det*.onnx", lambda: {"x": page(736)}),
    "ocr_direction": partial(packaged, "rapidocr*/models/*cls*.onnx", lambda: {"x": noise(6, 3, 48, 192)}),
    "ocr_recognition": partial(packaged, "rapidocr*/models/*rec*.onnx", lambda: {"x": noise(6, 3, 48, 320)}),
    "magika": partial(
        packaged, "magika/models/*/model.onnx", lambda: {"bytes": np.arange(2048, dtype=np.int32)[None] % 257}
    ),
    **{
        f"{name}_{rows}": partial(trees, kind, rows)
        for name, kind in (("forest", "RandomForestRegressor"), ("boosting", "GradientBoostingRegressor"))
        for rows in (1, 256)
    },
}


def ensure(folder: Path) -> Path:
    """The feed is written last, so a model that was interrupted is made again."""
    if not (folder / "feed.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "feed.npz", allow_pickle=False, **MAKERS[folder.name](folder / "model.onnx"))
    return folder
