"""Turns the MODEL of `tilefuse chat` and `tilefuse serve` into a plan."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from tilefuse._compile import compile_with, unpaged_warning
from tilefuse._error import Error
from tilefuse._plan import Plan
from tilefuse._plan_cache import CachedPlan, Record, digest
from tilefuse._repository import Repository, is_checkpoint
from tilefuse._terminal import note, progress_bar

_OPTIONS = "quantize", "rounding", "activations", "kv_type", "tensor_parallel", "target", "encoder"
# Where exporters put the model in a folder.
_EXPORTS = "model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx"
_PLAN_MAGIC = b"\x89TFUSE\r\n"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, a folder, an ONNX file or a plan")
    add = parser.add_argument_group("the model").add_argument
    add("--revision", metavar="NAME", help="a branch, tag or commit on the hub")
    add("--refresh", action="store_true", help="ask the hub for a newer revision than the cached plan's")
    add(
        "--tokenizer",
        metavar="NAME",
        help="a name on the hub, a folder or a tokenizer.json; default: MODEL's",
    )
    add("--quantize", metavar="FORMAT", help="such as int4, or none; default: int8, if that diverges little")
    add("--rounding", choices=["calibrated", "nearest"], help="how --quantize chooses the codes")
    add("--activations", choices=["float", "int8", "bf16"], help="what narrow weights are multiplied by")
    add("--kv-type", metavar="float32|float16|int8", help="the type of the cache")
    add("--tensor-parallel", metavar="N", type=int, help="shard the model over N ranks")
    add("--target", choices=["cpu", "cuda"], help="what the plan runs on")
    add("--encoder", metavar="FILE", help="an ONNX decoder's encoder; default: the one beside it")


def open_model(arguments: argparse.Namespace, *, for_generation: bool = True) -> Plan:
    """From the flags of `add_model_flags`. It reports its progress and its choices on standard error."""
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    model = _export_in(Path(arguments.model)) or arguments.model
    if is_checkpoint(model):
        plan = _open_checkpoint(arguments, options | {"paged_kv": for_generation})
    elif arguments.revision is not None:
        raise Error("invalid_argument", f"--revision is for a name on the hub, not the file {model!r}")
    elif _is_plan(Path(model)):
        if options:
            flag = "--" + next(iter(options)).replace("_", "-")
            raise Error("invalid_argument", f"{flag} is for compiling, and {model!r} is a plan already")
        plan = Plan.load(model)
    else:
        if options.get("quantize") == "none":
            del options["quantize"]
        with progress_bar("Compiling") as progress:
            plan = compile_with(Path(model), options | {"paged_kv": for_generation}, progress)
    if warning := unpaged_warning(plan):
        note(f"tilefuse: warning: {warning}")
    return plan


def _export_in(folder: Path) -> str | None:
    """The ONNX file of a folder that has no checkpoint."""
    if any(folder.glob("model.safetensors*")):
        return None
    return next((str(folder / name) for name in _EXPORTS if (folder / name).is_file()), None)


def _is_plan(path: Path) -> bool:
    if path.suffix == ".plan" or not path.is_file():
        return not path.suffix.lower().startswith(".onnx")
    with path.open("rb") as file:
        return file.read(len(_PLAN_MAGIC)) == _PLAN_MAGIC


def _stamp(repository: Repository) -> str:
    """On the hub the commit, and which files it has to offer. In a folder, their sizes and times."""
    names = repository.fetch_text_files()
    if not repository.is_local:
        return digest([repository.folder.name, names])
    files = {
        path for pattern in ("*.json", "*.jinja", "*.safetensors") for path in repository.folder.glob(pattern)
    }
    states = {path.name: path.stat() for path in files if path.exists()}
    return digest({name: [one.st_size, one.st_mtime_ns, one.st_ctime_ns] for name, one in states.items()})


def _open_checkpoint(arguments: argparse.Namespace, options: dict[str, Any]) -> Plan:
    repository = Repository(arguments.model, arguments.revision)
    source = str(repository.folder.resolve()) if repository.is_local else repository.name
    # Another tokenizer may measure another divergence.
    cached = CachedPlan(source, [source, arguments.revision, arguments.tokenizer, options])
    with cached.locked():
        record = cached.record()
        may_change = repository.is_local or arguments.refresh or arguments.revision is not None
        is_current = record and (
            (record.is_complete and not may_change) or record.stamp == _stamp(repository)
        )
        plan = cached.load() if is_current else None
        if plan is None or record is None:
            plan, record = _compile(arguments, options)
            cached.store(plan, record)
    note(f"Precision: {record.precision}")
    return plan


def _compile(arguments: argparse.Namespace, options: dict[str, Any]) -> tuple[Plan, Record]:
    # Not at the top, since a start from the cache needs none of ONNX.
    from tilefuse._precision import compile_checkpoint
    from tilefuse.checkpoints import Checkpoint

    checkpoint = Checkpoint(arguments.model, revision=arguments.revision)
    stamp = _stamp(checkpoint.repository)
    plan, precision = compile_checkpoint(checkpoint, options, arguments.tokenizer)
    return plan, Record(stamp, precision, is_complete=not checkpoint.repository.is_offline)
