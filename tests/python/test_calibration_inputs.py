"""The ways to give calibration inputs in Python, and to the command that the package installs."""

import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tilefuse as package

from tests.python.byte_tokenizer import BOS, save_tokenizer

DECODER = Path(__file__).parents[1] / "command" / "exports" / "qwen3.onnx"
TEXTS = [f"Text number {number} tells of {number * number} naïve herons." for number in range(12)]
TOKENS = [[BOS, *text.encode()] for text in TEXTS]


@pytest.fixture
def model(tmp_path):
    """As on the hub, with the tokenizer in the folder above."""
    (save_tokenizer(tmp_path) / "onnx").mkdir()
    return shutil.copy(DECODER, tmp_path / "onnx" / "model.onnx")


@pytest.fixture
def compiled(tmp_path):
    def plan_bytes(model, calibration, **options):
        package.compile(model, quantize="int4", calibration=calibration, **options).save(
            tmp_path / "python.plan"
        )
        return (tmp_path / "python.plan").read_bytes()

    return plan_bytes


def test_texts_tokens_and_files_give_the_same_plan(tmp_path, model, compiled):
    expected = compiled(model, ({"input_ids": np.int32([row])} for row in TOKENS))
    assert compiled(model, TOKENS[::-1]) != expected
    assert compiled(model, TOKENS) == expected
    assert compiled(model, TEXTS) == expected
    assert compiled(DECODER, TEXTS, tokenizer=tmp_path) == expected

    # As an editor on Windows saves it.
    (tmp_path / "texts.TXT").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-8-sig"))
    assert compiled(model, tmp_path / "texts.TXT") == expected
    words = "compile", model, "-o", "command.plan", "--quantize", "int4", "--calibration", "texts.TXT"
    subprocess.run([sys.executable, "-m", "tilefuse", *words], cwd=tmp_path, check=True)
    assert (tmp_path / "command.plan").read_bytes() == expected


def test_a_plan_keeps_its_divergence(tmp_path):
    plan = package.compile(DECODER, quantize="int4", calibration=itertools.cycle(TOKENS))
    plan.save(tmp_path / "model.plan")
    assert package.Plan.load(tmp_path / "model.plan").divergence == plan.divergence
    assert (
        0 < plan.divergence.kl < package.compile(DECODER, quantize="int3", calibration=TOKENS).divergence.kl
    )
    assert package.compile(DECODER, quantize="int4", rounding="nearest").divergence is None


@pytest.mark.parametrize(
    ("calibration", "words"),
    [
        ([], "empty"),
        (TEXTS, "no tokenizer.json"),
        ("absent.npz", "cannot read"),
        (DECODER, "cannot read"),
        ([[[1], [2, 3]]], "no array"),
        ([{"tokens": [1]}], "no input 'tokens'"),
        ([object()], "not one of ONNX's types"),
        (TOKENS[:2], "at least 4"),
    ],
)
def test_bad_inputs_are_refused(calibration, words):
    with pytest.raises(package.Error, match=words):
        package.compile(DECODER, quantize="int4", calibration=calibration)


def test_ctrl_c_ends_calibrating():
    # The timer counts the process's own work, of which importing the model takes far less.
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    # Python looks for signals only between its instructions, and has none between the call and `extend`.
    samples, finished = [[("input_ids", 7, np.ones((128, 256), np.int64))]], []
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            finished.extend(
                map(package._native.compile_file, [DECODER], [[("quantize", b"int4")]], [samples])
            )
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert not finished
