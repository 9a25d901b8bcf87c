"""The `tilefuse` command. It tokenizes any text that is given as samples, and hands over to the program."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tilefuse._error import Error
from tilefuse._samples import samples_of

PROGRAM = Path(__file__).parent / "bin" / "tilefuse"
SAMPLE_FLAGS = "--calibration", "--samples"


def _is_text(path: str) -> bool:
    return path.lower().endswith(".txt")


def _run_with_tokens(given: argparse.Namespace, rest: list[str]) -> int:
    model = next((word for word in rest if Path(word).suffix.lower().startswith(".onnx")), None)
    with tempfile.TemporaryDirectory() as temporary:
        for flag in SAMPLE_FLAGS:
            for path in getattr(given, flag[2:]):
                if _is_text(path):
                    samples, path = samples_of(path, model, given.tokenizer), tempfile.mkdtemp(dir=temporary)
                    for number, sample in enumerate(samples):
                        np.savez(Path(path, f"{number:09}"), *sample.values())
                rest += [flag, path]
        return subprocess.call([PROGRAM, *rest])


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the command would inherit.
    parser = argparse.ArgumentParser("tilefuse", add_help=False, allow_abbrev=False)
    for flag in SAMPLE_FLAGS:
        parser.add_argument(flag, action="append", default=[])
    parser.add_argument("--tokenizer")
    given, rest = parser.parse_known_args()
    if not any(map(_is_text, given.calibration + given.samples)):
        os.execv(PROGRAM, ["tilefuse", *sys.argv[1:]])
    try:
        sys.exit(_run_with_tokens(given, rest))
    except Error as error:
        sys.exit(f"tilefuse: error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
