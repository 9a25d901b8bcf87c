"""A model in the form that each runtime takes: int4 in blocks of 32, each weight rounded to nearest."""

from __future__ import annotations

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import tilefuse

from bench.contenders import Command, capture
from bench.generation import gguf_files
from bench.generation.models import Model
from bench.generation.store import digest
from bench.workloads import int4
from models import llama
from tools.environment import BUILD, ROOT, ensure_genai, ensure_optimum

# Calibrated codes would run at the same speed.
PLAN_FLAGS = "--paged-kv --quantize int4 --rounding nearest --activations int8"
# Left alone, both exporters would keep more bits for the embedding, and OpenVINO's for the head too.
ONNXRUNTIME_EXPORTER = (
    "onnxruntime_genai.models.builder --input {checkpoint} --output {folder} --cache_dir {folder}/scratch "
    "--precision int4 --execution_provider cpu --extra_options block_size=32 accuracy_level=4 "
    "prune_lm_head=true shared_embeddings=true op_types_to_quantize=MatMul/Gather hf_token=false"
)
OPENVINO_EXPORTER = (
    "optimum.commands.optimum_cli export openvino --model {checkpoint} --task text-generation-with-past "
    "--weight-format int4 --sym --group-size 32 --ratio 1 --all-layers --disable-convert-tokenizer {folder}"
)


@cache
def digest_of_tilefuse() -> str:
    libraries = (BUILD / "release" / "lib").glob("libtilefuse_*.so")
    importer = (Path(tilefuse.__file__).parent / "checkpoints").glob("*.py")
    return digest(BUILD / "release" / "bin" / "tilefuse", *sorted([*libraries, *importer]))


def compile_command(model: Model, plan: Path, kv_type: str = "f16", ranks: int = 1) -> Command:
    flags = [*PLAN_FLAGS.split(), "--kv-type", kv_type, *["--tensor-parallel", str(ranks)] * (ranks > 1)]
    return ["tilefuse", "compile", model.checkpoint().folder, "-o", plan, *flags]


def plan(model: Model, kv_type: str, ranks: int) -> Path:
    def write(folder: Path) -> None:
        capture(*compile_command(model, folder / "model.plan", kv_type, ranks))

    recipe = f"{PLAN_FLAGS}\n{digest_of_tilefuse()}"
    return model.converted(f"tilefuse-{kv_type}-{ranks}", recipe, write) / "model.plan"


def gguf(model: Model) -> Path:
    def write(folder: Path) -> None:
        gguf_files.write_gguf(model.checkpoint(), folder / "model.gguf")

    return model.converted("llama.cpp", digest(gguf_files, int4), write) / "model.gguf"


def float32_onnx(model: Model) -> Path:
    def write(folder: Path) -> None:
        llama.export(model.checkpoint().folder, folder)

    return model.converted("float32", digest(llama), write) / "model.onnx"


def exported(model: Model, peer: str, exporter: str) -> Path:
    """By a peer's own exporter, which is a Python module and its flags."""

    def write(folder: Path) -> None:
        words = [
            word.format(checkpoint=model.checkpoint().folder, folder=folder) for word in exporter.split()
        ]
        variables = {**os.environ, "PYTHONPATH": f"{ensure_genai()}{os.pathsep}{ensure_optimum()}"}
        # It logs every node, which is of interest only if it fails.
        done = subprocess.run([sys.executable, "-m", *words], env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}{peer}'s exporter failed on {model.name}")

    return model.converted(peer, f"{exporter}\n{digest(ROOT / 'bench' / 'genai-requirements.txt')}", write)
