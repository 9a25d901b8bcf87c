"""Decides what MODEL is, and finds its plan and the files that go with it."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tilefuse import Error, Plan
from tilefuse._models import open_model
from tilefuse._repository import is_checkpoint
from tilefuse.serve._encoder import POOLED_OUTPUT, takes_text
from tilefuse.serve._pooling import MODES, Pooling, read_pooling
from tilefuse.text._files import ModelFiles

_ONNX_FILES = "model.onnx", "onnx/model.onnx"
# Where exporters put the weights of a large model.
_DATA_SUFFIXES = "_data", ".data"
_GENERATING = re.compile("(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")


@dataclass(frozen=True)
class Model:
    name: str
    plan: Plan
    files: ModelFiles
    """Its tokenizer and settings, if it has any."""
    pooling: Pooling | None = None


def load_model(arguments: argparse.Namespace) -> Model:
    source, path = str(arguments.model), Path(arguments.model)
    # Clients see the name, so it leaves out the folders of a path.
    name = arguments.name or (
        path.stem if path.is_file() else path.resolve().name if path.is_dir() else source
    )
    task, files = arguments.task, None
    if is_checkpoint(source):
        files = ModelFiles(source, arguments.revision)
        if task is None and _is_language_model(files):
            task = "generate"
        if task != "generate":
            path = _onnx_file(files)
            arguments = argparse.Namespace(**{**vars(arguments), "model": str(path), "revision": None})
    elif path.is_file():
        # An export lies beside its tokenizer, or in the folder onnx/ there.
        folder = path.absolute().parent
        files = ModelFiles(folder.parent if folder.name == "onnx" else folder)
    plan = open_model(arguments, for_generation=task == "generate" if task else _has_cache(path))
    if plan.generates and (arguments.pooling or arguments.task == "infer"):
        raise Error(
            "invalid_argument", "this plan generates text, so --pooling and --task infer do not apply"
        )
    if arguments.task == "generate" and not plan.generates:
        raise Error("invalid_argument", "this plan was not compiled for generation, with --paged-kv")
    if arguments.tokenizer:
        text_files = ModelFiles(arguments.tokenizer)
    else:
        text_files = files if files and "tokenizer.json" not in plan.files else ModelFiles(plan)
    pooling = None if plan.generates else _pooling(arguments.pooling, plan, [files, text_files])
    return Model(name, plan, text_files, pooling)


def _is_language_model(files: ModelFiles) -> bool:
    """A model for embeddings may be made of one, and then has modules.json."""
    architectures = files.settings("config.json").get("architectures") or ()
    return any(_GENERATING.search(str(one)) for one in architectures) and files.text("modules.json") is None


def _has_cache(path: Path) -> bool:
    """Whether it is an ONNX file that takes tokens, and the keys and values of those before."""
    if not path.suffix.lower().startswith(".onnx"):
        return False
    import onnx  # It is slow to load, and a plan needs none of it.

    try:
        names = [one.name for one in onnx.load(path, load_external_data=False).graph.input]
    except Exception:  # The compiler will say what is wrong with it.
        return False
    return "input_ids" in names and any("past" in name for name in names)


def _onnx_file(files: ModelFiles) -> Path:
    for name in _ONNX_FILES:
        if path := files.path(name):
            for suffix in _DATA_SUFFIXES:
                files.path(name + suffix)
            return path
    problem = f"{files.name!r} has neither the config.json of a language model nor {' or '.join(_ONNX_FILES)}"
    raise Error("io", f"{problem}; give the path of its ONNX file")


def _pooling(wanted: str | None, plan: Plan, sources: list[ModelFiles | None]) -> Pooling | None:
    if wanted is not None and wanted not in MODES:
        if pooling := read_pooling(ModelFiles(wanted)):
            return pooling
        raise Error(
            "invalid_argument", f"--pooling {wanted} is none of {', '.join(MODES)}, and has no modules.json"
        )
    if wanted is None and not takes_text(plan):
        return None
    own = next((pooling for files in sources if files and (pooling := read_pooling(files))), None)
    if wanted is not None:
        return replace(own or Pooling(()), modes=(wanted,), unsupported=None)
    is_in_graph = any(info.name == POOLED_OUTPUT for info in plan.outputs)
    return own or (Pooling((), normalizes=False) if is_in_graph else None)
