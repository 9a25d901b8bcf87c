"""all-MiniLM-L6-v2, unchanged, against ONNX Runtime with its optimizer off."""

import json
import subprocess

import numpy as np
import pytest

from models.fetch import MINILM, fetch_model
from models.sentences import tokenize
from tests.command.model import collectives
from tests.real.peer import open_peer

LAYERS = 6
SENTENCES = [
    "A compiler turns one language into another.",
    "Yes.",
    "The ferry to the island was cancelled, so we spent the afternoon reading in a café by the harbour.",
    "Where is the nearest station?",
    "Tiles keep the numbers that are needed next close to the processor. " * 60,
]


@pytest.fixture(scope="module")
def model():
    return fetch_model(MINILM)


@pytest.fixture(scope="module")
def plan(command, model, tmp_path_factory):
    path = tmp_path_factory.mktemp("minilm") / "minilm.plan"
    subprocess.run([command, "compile", model, "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def peer(model):
    return open_peer(model)


@pytest.fixture
def embed(tilefuse, tmp_path):
    def run(file, inputs, *flags):
        np.savez(tmp_path / "inputs.npz", **inputs)
        tilefuse("run", file, "-i", "inputs.npz", "-o", ".", *flags)
        return np.load(tmp_path / "last_hidden_state.npy")

    return run


@pytest.mark.parametrize(
    "sentences", [SENTENCES[:1], SENTENCES[:4], SENTENCES[2:], [tuple(SENTENCES[:2]), "Hi"]]
)
def test_padded_batches_match(embed, plan, peer, sentences):
    inputs = tokenize(sentences)
    np.testing.assert_allclose(embed(plan, inputs), peer.run(None, inputs)[0], rtol=0, atol=1e-4)


def test_an_empty_sentence_matches_on_its_tokens(embed, plan, peer):
    # Its padding is too ill-conditioned to compare in float32: there, ONNX Runtime is itself 7e-5 from a
    # float64 run.
    inputs = tokenize(["", SENTENCES[2]])
    tokens = inputs["attention_mask"] == 1
    np.testing.assert_allclose(
        embed(plan, inputs)[tokens], peer.run(None, inputs)[0][tokens], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("flag", ["--reference", "--no-fuse"])
def test_the_slow_paths_match_too(embed, model, peer, flag):
    inputs = tokenize(SENTENCES[:2])
    np.testing.assert_allclose(embed(model, inputs, flag), peer.run(None, inputs)[0], rtol=0, atol=1e-4)


def test_a_sentence_has_the_same_bits_alone_and_padded_in_a_batch(embed, plan):
    alone = embed(plan, tokenize(SENTENCES[:1]), "--threads", 1)[0]
    np.testing.assert_array_equal(embed(plan, tokenize(SENTENCES), "--threads", 2)[0, : len(alone)], alone)


@pytest.mark.parametrize("ranks", [2, 3])
def test_tensor_parallel_matches_the_unsharded_plan(tilefuse, embed, model, plan, ranks):
    tilefuse("compile", model, "-o", "sharded.plan", "--tensor-parallel", ranks)
    for sentences in SENTENCES[:1], SENTENCES[1:]:
        inputs = tokenize(sentences)
        np.testing.assert_allclose(embed("sharded.plan", inputs), embed(plan, inputs), rtol=0, atol=1e-4)

    whole, sharded = (json.loads(tilefuse("inspect", one, "--json").stdout) for one in (plan, "sharded.plan"))
    assert collectives(sharded) == ["MatMulAllReduce"] * 2 * LAYERS
    matrix_bytes = LAYERS * 12 * 384 * 384 * 4
    replicated_bytes = whole["weight_bytes"] - matrix_bytes
    assert max(sharded["rank_weight_bytes"]) <= replicated_bytes + matrix_bytes / ranks


def test_a_layer_takes_at_most_ten_steps_and_all_are_tuned(tilefuse, plan):
    steps = json.loads(tilefuse("inspect", plan, "--json", "--verify").stdout)["steps"]
    assert len(steps) <= 10 * LAYERS
    assert [step["op"] for step in steps].count("Attention") == LAYERS
    assert all(step["tuned"] for step in steps)


def test_too_long_a_sequence_is_refused(tilefuse, plan):
    message = tilefuse("bench", plan, "--dim", "sequence_length=513", status=1).stderr
    assert "/embeddings/Add_1" in message
    assert "513 against 512" in message
