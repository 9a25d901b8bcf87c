"""Runs fuzzers of the sanitize build, which `./dev test long` makes: ./dev exec python -m tests.fuzz model

A corpus grows in build/fuzz/NAME, and a finding is written beside that folder.
"""

import argparse
import hashlib
import io
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from tests.differential import dynamic, microsoft
from tests.differential.patterns import generate
from tools.environment import BUILD, ROOT, TEST_FILES

LARGEST_SEED = 12_000
FUZZERS = ("model", "plan", "npy")


def model_seeds():
    """From the generator, and from what the last run of the command's tests has left."""
    models = [generate(seed).model for seed in range(300)]
    models += [dynamic.generate(seed).model for seed in range(200)]
    models += [microsoft.generate(name, seed).model for name in microsoft.GENERATORS for seed in range(8)]
    models += [onnx.load(file) for file in ROOT.glob("tests/runtime/plans/*/model.onnxtxt")]
    seeds = [model.SerializeToString() for model in models]
    seeds += [file.read_bytes() for file in TEST_FILES.rglob("model.onnx") if file.is_file()]
    return {seed for seed in seeds if len(seed) <= LARGEST_SEED}


def as_two_fields(plan):
    """The metadata and the weights, each after its tag and a length of three bytes."""
    header, [length] = 56, struct.unpack_from("<Q", plan, 24)
    return b"".join(
        bytes([number << 3 | 2, len(part) & 127 | 128, len(part) >> 7 & 127 | 128, len(part) >> 14]) + part
        for number, part in (
            (1, plan[header : header + length]),
            (2, plan[-(-(header + length) // 64) * 64 :]),
        )
    )


def plan_seeds():
    import tilefuse

    plans = [file.read_bytes() for file in ROOT.glob("tests/runtime/plans/*/model.plan")]
    variants = [{}, {}, {"fuse": False}, {"quantize": "int4", "activations": "int8"}, {"tensor_parallel": 2}]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "seed.plan")
        for model in model_seeds():
            try:
                tilefuse.compile(model, **variants[len(model) % len(variants)]).save(file)
            except tilefuse.Error:
                continue  # Some tests are of refusals.
            plans.append(file.read_bytes())
    return {as_two_fields(plan) for plan in plans if len(plan) <= 2 * LARGEST_SEED}


def npy_seeds():
    for dtype in ("?", "i1", "<u2", ">i8", "<f2", ">f4", "<f8"):
        for shape, order, version in ((), "C", 1), ((0, 2), "C", 2), ((2, 3, 2), "F", 1), ((5,), "C", 3):
            file = io.BytesIO()
            np.lib.format.write_array(file, np.ones(shape, dtype, order), (version, 0))
            yield file.getvalue()


def fuzz(name, seconds, seed):
    """Gives whether it found nothing."""
    corpus = BUILD / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for content in {"model": model_seeds, "plan": plan_seeds, "npy": npy_seeds}[name]():
        (corpus / hashlib.sha1(content).hexdigest()).write_bytes(content)
    limits = [f"-max_total_time={seconds}", "-timeout=30", "-rss_limit_mb=4000", "-malloc_limit_mb=100000000"]
    program = BUILD / "sanitize" / "bin" / f"{name}_fuzzer"
    words = [program, corpus, *limits, f"-seed={seed}", f"-artifact_prefix={corpus}-", "-print_final_stats=1"]
    return subprocess.run(words, check=False).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=FUZZERS)
    parser.add_argument("--seconds", type=int, default=600, help="for each")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    sys.exit(not all(fuzz(name, arguments.seconds, arguments.seed) for name in arguments.names))


if __name__ == "__main__":
    main()
