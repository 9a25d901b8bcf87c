"""AdvanceStep, on worked examples."""

from pathlib import Path

import numpy as np
import pytest

MODELS = Path(__file__).parents[3] / "models"
OUTPUTS = "tokens positions lengths slots"
PLAIN = {
    "input_tokens": [7, 7, 7],
    "sampled_token_ids": [[11], [12]],
    "input_positions": [2, 7, 5],
    "seq_lens": [3, 8, 6],
    "slot_mapping": [9, 9, 9],
    "block_tables": [[5, 1, 0], [2, 9, 4]],
}
SPECULATIVE = {
    "input_tokens": [7] * 6,
    "sampled_token_ids": [[11, -1, -1], [21, 22, 23]],
    "input_positions": [2, 3, 4, 4, 5, 6],
    "seq_lens": [3, 4, 5, 5, 6, 7],
    "slot_mapping": [9] * 6,
    "block_tables": [[5, 1, 0], [2, 9, 4]],
    "spec_token": [[31, 32], [41, 42]],
    "accepted_num": [0, 2],
}


@pytest.fixture
def step(build):
    def make(values, attributes="block_size = 4", dtype=np.int64):
        tensors = {name: np.array(value, dtype) for name, value in values.items()}
        node = f"{', '.join(OUTPUTS.split())} = ai.tilefuse.AdvanceStep<{attributes}>({', '.join(tensors)})"
        shapes = {name: [None] * tensor.ndim for name, tensor in tensors.items()}
        return build(node, tensors, " ".join(tensors), OUTPUTS, shapes)

    return make


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("values", "attributes", "expected"),
    [
        (PLAIN, "", [[11, 12, 0], [3, 8, 0], [4, 9, 6], [23, 16, -1]]),
        (PLAIN | {"sampled_token_ids": [11]}, "", [[11, 0, 0], [3, 0, 0], [4, 8, 6], [23, -1, -1]]),
        (PLAIN, ', addressing = "strided"', [[11, 12, 0], [3, 8, 0], [4, 9, 6], [23, 12, -1]]),
        (
            SPECULATIVE,
            "",
            [[11, 31, 32, 23, 41, 42], [3, 4, 5, 7, 8, 9], [4, 5, 6, 8, 9, 10], [23, 4, 5, 39, 16, 17]],
        ),
    ],
    ids=["plain", "vector of samples", "strided", "speculative"],
)
def test_it_advances(step, values, attributes, expected, dtype):
    results = step(values, "block_size = 4" + attributes, dtype).run()
    np.testing.assert_array_equal(results, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (PLAIN | {"seq_lens": [3, 12, 6]}, ["sequence 1", "position 12", "block_tables"]),
        (PLAIN | {"seq_lens": [-1, 1, 6]}, ["sequence 0", "position -1"]),
        (SPECULATIVE | {"accepted_num": [0, 5]}, ["sequence 1", "position 12"]),
        (PLAIN | {"block_tables": [[2**29, 1, 0], [2, 9, 4]]}, ["slot_mapping", str(2**31 + 3), "int32"]),
        (PLAIN | {"block_tables": [[5, 1, 0]]}, ["block_tables", "too few rows"]),
        (PLAIN | {"sampled_token_ids": [1, 2, 3, 4]}, ["more sampled_token_ids"]),
        (PLAIN | {"sampled_token_ids": [[1, 2]]}, ["sampled_token_ids", "one column"]),
        (PLAIN | {"slot_mapping": [9]}, ["slot_mapping", "length of input_tokens"]),
        (SPECULATIVE | {"spec_token": [[31], [41]]}, ["one column more than spec_token"]),
        (SPECULATIVE | {"accepted_num": [0]}, ["accepted_num"]),
    ],
)
def test_inputs_that_do_not_fit_are_named(step, values, words):
    message = step(values, dtype=np.int32).refusal()
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    ("values", "attributes", "word"),
    [
        (PLAIN, "block_size = 0", "block_size is 0"),
        (PLAIN, 'block_size = 4, addressing = "flat"', "'flat'"),
        (SPECULATIVE, 'block_size = 4, addressing = "strided"', "drafts"),
    ],
)
def test_attributes_that_make_no_sense_are_named(step, values, attributes, word):
    assert word in step(values, attributes).refusal()


@pytest.mark.parametrize(
    ("name", "values", "slots"),
    [
        ("advance_step", PLAIN | {"sampled_token_ids": [11, 12]}, [23, 16, -1]),
        ("advance_step_speculative", SPECULATIVE, [23, 4, 5, 39, 16, 17]),
    ],
)
def test_the_examples_run(tilefuse, tmp_path, name, values, slots):
    np.savez(tmp_path / "inputs.npz", **values)
    tilefuse("run", MODELS / f"{name}.onnxtxt", "-i", "inputs.npz", "-o", ".")
    assert list(np.load(tmp_path / "next_slots.npy")) == slots
