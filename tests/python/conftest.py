import functools

import numpy as np
import onnx
import pytest
import tilefuse

from tests.evaluator import evaluator_of
from tests.python.common import DECODER


@pytest.fixture
def compile_graph(save_model, tmp_path):
    return lambda graph, **options: tilefuse.compile(tmp_path / save_model(graph), **options)


@pytest.fixture(scope="session")
def decoder():
    return tilefuse.compile(DECODER, paged_kv=True)


@pytest.fixture
def generator(decoder):
    return tilefuse.Generator(decoder, threads=1)


@pytest.fixture(scope="session")
def greedy():
    """The decoder's likeliest tokens, from a plain loop over ONNX's own evaluator."""
    evaluator = evaluator_of(onnx.load(DECODER))
    pasts = evaluator.input_names[3:]

    @functools.cache
    def run(prompt, count):
        tokens, cache = list(prompt), [np.zeros((1, 2, 0, 16), np.float32)] * len(pasts)
        for _ in range(count):
            positions = np.arange(cache[0].shape[2], len(tokens))[None]
            inputs = {
                "input_ids": np.array(tokens)[positions],
                "attention_mask": np.ones((1, len(tokens)), np.int64),
                "position_ids": positions,
            }
            logits, *cache = evaluator.run(None, inputs | dict(zip(pasts, cache)))
            tokens.append(int(logits[0, -1].argmax()))
        return tokens[len(prompt) :]

    return lambda prompt, count: list(run(tuple(prompt), count))
