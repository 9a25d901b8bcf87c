"""The `tilefuse` command. It does what needs Python: chat, serve, checkpoints and samples of text.

It hands all else over to the program.
"""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tilefuse._error import Error
from tilefuse._repository import is_checkpoint, tokenizer_folder
from tilefuse._samples import samples_of
from tilefuse._terminal import errors_as_lines

PROGRAM = Path(__file__).parent / "bin" / "tilefuse"
PYTHON_VERBS = "chat", "serve"
PAGING_VERBS = "compile", "generate", "inspect"
MODEL_VERBS = *PAGING_VERBS, "compare", "bench", "run"
SAMPLE_FLAGS = "--calibration", "--samples"
# The program's flags that take no value, besides those that start with --no-.
SWITCHES = (
    *("--paged-kv", "--tf32", "--explain", "--print-ir", "--time-passes"),
    *("--json", "--dot", "--verify", "--reference", "--replay", "--profile", "--"),
)


def _is_text(path: str) -> bool:
    return path.lower().endswith(".txt")


def _place_of_model(words: list[str]) -> int | None:
    """The first word after the verb that is neither a flag nor a flag's value."""
    is_value = False
    for place, word in enumerate(words[1:], 1):
        if not is_value and not word.startswith("-"):
            return place
        is_whole = word in SWITCHES or word.startswith("--no-") or "=" in word
        is_value = not is_value and not is_whole and (word.startswith("--") or len(word) == 2)
    return None


def _link(words: list[str], place: int, revision: str | None, temporary: Path) -> Path:
    """Puts a checkpoint's graph in its place among the words, and gives the folder of its files."""
    from tilefuse.checkpoints import Checkpoint, to_onnx

    checkpoint, model = Checkpoint(words[place], revision=revision), temporary / "checkpoint.onnx"
    model.write_bytes(to_onnx(checkpoint).SerializeToString())
    checkpoint.repository.fetch_text_files()
    words[place] = str(model)
    is_paged = words[0] in PAGING_VERBS and "--paged-kv" not in words
    words[1:1] = ["--data-folder", str(checkpoint.folder.absolute()), *["--paged-kv"] * is_paged]
    return checkpoint.folder


def _run_prepared(given: argparse.Namespace, words: list[str], place: int | None, temporary: Path) -> int:
    model, tokenizer = place and words[place], given.tokenizer
    if place and is_checkpoint(model):
        folder = _link(words, place, given.revision, temporary)
        tokenizer = tokenizer or folder
    elif given.revision is not None:
        raise Error("invalid_argument", "--revision is for a name on the hub, and the model is none")
    if given.tokenizer and "--paged-kv" in words and (own := tokenizer_folder(given.tokenizer)):
        words[1:1] = ["--tokenizer-folder", str(own.absolute())]
    for flag in SAMPLE_FLAGS:
        for path in getattr(given, flag[2:]):
            if _is_text(path):
                samples, path = samples_of(path, model, tokenizer), tempfile.mkdtemp(dir=temporary)
                for number, sample in enumerate(samples):
                    np.savez(Path(path, f"{number:09}"), *sample.values())
            words += [flag, path]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Which also ends the program.
    status = subprocess.call([PROGRAM, *words])
    return status if status >= 0 else 128 - status


def main() -> None:
    verb = sys.argv[1] if sys.argv[1:] else None
    if verb in PYTHON_VERBS:
        with errors_as_lines():
            module = importlib.import_module(f"tilefuse.{verb}")
        sys.exit(module.main(sys.argv[2:]))
    parser = argparse.ArgumentParser("tilefuse", add_help=False, allow_abbrev=False)
    for flag in SAMPLE_FLAGS:
        parser.add_argument(flag, action="append", default=[])
    parser.add_argument("--tokenizer")
    parser.add_argument("--revision")
    given, words = parser.parse_known_args()
    place = _place_of_model(words) if verb in MODEL_VERBS and not {"-h", "--help"} & set(words) else None
    has_text = any(map(_is_text, given.calibration + given.samples))
    names_tokenizer = given.tokenizer and "--paged-kv" in words
    if not (place and (has_text or names_tokenizer or given.revision or is_checkpoint(words[place]))):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the program would inherit.
        os.execv(PROGRAM, ["tilefuse", *sys.argv[1:]])
    with errors_as_lines(), tempfile.TemporaryDirectory() as temporary:
        sys.exit(_run_prepared(given, words, place, Path(temporary)))


if __name__ == "__main__":
    main()
