"""Technical English that no calibration has seen: the reference manual that comes with Python."""

from __future__ import annotations

from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from models.smollm import tokenizer

LENGTH = 512
# Those with the most prose and the fewest tables.
JUDGED = "objects", "naming", "specialnames", "try", "import", "function"


def flowed(topic: str) -> str:
    """With each paragraph on one line."""
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in topics[topic].split("\n\n"))


def judged_tokens() -> NDArray[np.int64]:
    """For SmolLM2, with a row for each text."""
    return np.array([tokenizer().encode(flowed(topic)).ids[:LENGTH] for topic in JUDGED])
