"""all-MiniLM-L6-v2 in 8 bits: quantized while compiling, and as ONNX Runtime's quantizer left it."""

import numpy as np
import pytest

from models.fetch import MINILM, fetch_model
from models.sentences import cosines, embeddings
from tests.real.peer import open_peer


def peer_embeddings(model):
    return embeddings(lambda inputs: open_peer(model).run(None, inputs)[0])


@pytest.fixture(scope="module")
def exact():
    return peer_embeddings(fetch_model(MINILM))


@pytest.fixture
def our_embeddings(tilefuse, tmp_path):
    def run(file, inputs):
        np.savez(tmp_path / "inputs.npz", **inputs)
        tilefuse("run", file, "-i", "inputs.npz", "-o", ".")
        return np.load(tmp_path / "last_hidden_state.npy")

    return lambda file: embeddings(lambda inputs: run(file, inputs))


def test_int8_weights_and_activations_keep_every_sentence(tilefuse, our_embeddings, exact):
    flags = ["--quantize", "int8", "--activations", "int8", "--explain"]
    report = tilefuse("compile", fetch_model(MINILM), "-o", "int8.plan", *flags).stdout
    assert "Quantized 37 weights" in report
    assert "int8 activations" in report.partition("Not fused:")[0]
    assert "int8 activations" not in report.partition("Not fused:")[2]
    assert cosines(our_embeddings("int8.plan"), exact).min() >= 0.999


def test_the_published_int8_model_is_as_good_as_in_onnx_runtime(our_embeddings, exact):
    # A last-bit difference can tip an activation to the next code, and later layers spread that. So the two
    # runtimes are measured against what the model's own rounding loses.
    model = fetch_model(MINILM, "onnx/model_quantized.onnx")
    ours, theirs = our_embeddings(model), peer_embeddings(model)
    their_loss = 1 - cosines(theirs, exact)
    assert (1 - cosines(ours, theirs) < their_loss).all()
    assert (1 - cosines(ours, exact)).mean() < 1.1 * their_loss.mean()
