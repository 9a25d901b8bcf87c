"""The tables of models in float32."""

from __future__ import annotations

from functools import partial

from bench.comparison import Comparison
from bench.contenders import Contender, LlamaCpp, OnnxRuntime, OpenVino, Tilefuse, Tolerance
from bench.limits import Limit, MultiplyLimit, ReadLimit, multiply_adds, operand_bytes
from bench.report import columns
from bench.tables.table import FLOAT32, Table, against_all
from bench.workloads import media as media_workloads
from bench.workloads.floats import Recipe, dense_layer, minilm, optimized_offline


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
