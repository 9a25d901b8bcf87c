"""Technical English to judge quantized models on: the reference manual that comes with Python."""

from __future__ import annotations

from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from models.smollm import tokenizer

LENGTH = 512
# Long ones, with few tables.
JUDGED = "objects", "naming", "specialnames", "try", "import", "function"
# For a calibration that is given text. None repeats one of the above.
OTHERS = (
    "types",
    "typesseq",
    "string-methods",
    "formatstrings",
    "debugger",
    "comparisons",
    "calls",
    "assignment",
)


def paragraphs(topic: str) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in topics[topic].split("\n\n")]


def judged_tokens() -> NDArray[np.int64]:
    """For SmolLM2, with a row for each text."""
    return np.array([tokenizer().encode("\n\n".join(paragraphs(topic))).ids[:LENGTH] for topic in JUDGED])


def judged_paragraphs() -> list[str]:
    """The first ten of each text that are more than a heading."""
    return [one for topic in JUDGED for one in [one for one in paragraphs(topic) if len(one) > 60][:10]]


def other_paragraphs() -> list[str]:
    return [paragraph for topic in OTHERS for paragraph in paragraphs(topic)]
