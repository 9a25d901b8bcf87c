"""Programs that were written for ONNX Runtime, where it is not installed and its name stands for tilefuse."""

import os
import subprocess
import sys

from tools.environment import PEERS, ROOT

SWAP = """
import importlib.util, sys, tilefuse
assert importlib.util.find_spec("onnxruntime") is None
sys.modules["onnxruntime"] = tilefuse
"""


def lines_from(program, *arguments):
    path = os.pathsep.join(part for part in os.environ["PYTHONPATH"].split(os.pathsep) if part != str(PEERS))
    words = [sys.executable, "-c", SWAP + program, *arguments]
    done = subprocess.run(
        words, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_rapidocr_reads_a_page():
    program = """
import numpy
from PIL import Image, ImageDraw, ImageFont
from rapidocr_onnxruntime import RapidOCR
page = Image.new("RGB", (720, 260), "white")
for row, text in enumerate(sys.argv[1:]):
    ImageDraw.Draw(page).text((30, 30 + 70 * row), text, "black", ImageFont.load_default(36))
for _, text, _ in RapidOCR()(numpy.asarray(page))[0]:
    print(text)
"""
    texts = ["Invoice 2048", "Total due: 317.50", "Thank you for your order"]
    assert [line.replace(" ", "") for line in lines_from(program, *texts)] == [
        text.replace(" ", "") for text in texts
    ]


def test_magika_names_the_types_of_files():
    program = """
from magika import Magika
for result in Magika().identify_paths(sys.argv[1:]):
    print(result.output.label)
"""
    files = {"tools/verbs.py": "python", "runtime/session.cc": "cpp", "docs/performance.svg": "svg"}
    assert lines_from(program, *(ROOT / name for name in files)) == list(files.values())
