"""Sentences, and MiniLM's embeddings of them, for measuring what quantization costs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from models.fetch import MINILM, fetch_file

Array = NDArray[Any]

SENTENCES = (
    "Yes.",
    "Thanks, see you tomorrow!",
    "Where is the nearest station?",
    "how do i reset my router password",
    "A compiler turns one language into another.",
    "The cat slept on the warm bonnet of the car.",
    "Whisk three eggs with the sugar until the mixture is pale and thick.",
    "The central bank raised its main rate by a quarter of a point, to 4.75%.",
    "Take one tablet twice a day with food, and stop if a rash appears.",
    "She scored in the 89th minute and sent the match to extra time.",
    "Photosynthesis stores the energy of sunlight in the bonds of sugar.",
    "The tenant shall give the landlord thirty days' notice in writing.",
    "I waited two weeks for this kettle and it leaked on the first morning.",
    "Honestly one of the best films I've seen in years, go watch it.",
    "Expect heavy snow above 800 metres, with gales along the coast overnight.",
    "TypeError: cannot read properties of undefined (reading 'length')",
    "Every even number greater than two may be the sum of two primes, but nobody has proved it.",
    "Constantinople fell to the Ottoman army in May 1453.",
    "The second movement opens with a lone oboe over plucked strings.",
    "Could you move Thursday's meeting to 3 p.m. and invite the design team?",
    "Grief, he found, was less like a wound than like weather.",
    "Der Zug nach München fährt heute von Gleis sieben ab.",
    "The ferry to the island was cancelled, so we spent the afternoon reading in a café by the harbour.",
    "Although the first survey found no link between sleep and memory, a larger one, which followed nurses "
    "through ten years of night shifts, showed that those who slept least also forgot most, and that the gap "
    "widened with age even after diet, income and exercise were taken into account.",
)


def tokenize(sentences: Sequence[str | tuple[str, str]]) -> dict[str, Array]:
    """MiniLM's inputs for one padded batch."""
    tokenizer = Tokenizer.from_file(str(fetch_file(MINILM, "tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    encodings = tokenizer.encode_batch(list(sentences))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(one, field) for one in encodings]) for name, field in fields.items()}


def embeddings(run: Callable[[dict[str, Array]], Array], texts: Sequence[str] = SENTENCES) -> Array:
    """One mean-pooled unit vector for each text. `run` gives MiniLM's last hidden state."""
    inputs = tokenize(texts)
    sums = (run(inputs).astype(np.float64) * inputs["attention_mask"][..., None]).sum(axis=1)
    units: Array = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return units


def cosines(first: Array, second: Array) -> Array:
    """For each sentence, the cosine between two results of `embeddings`."""
    products: Array = np.vecdot(first, second)
    return products
