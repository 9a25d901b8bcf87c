"""all-MiniLM-L6-v2 behind /v1/embeddings, against ONNX Runtime and a plain mean."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse
from tilefuse.serve._pooling import read_pooling
from tilefuse.text._files import ModelFiles

from models.fetch import MINILM, fetch_model
from models.sentences import SENTENCES, tokenize
from tests.real.peer import open_peer
from tests.real.serving.server import refusal, serving, wait_until

ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Yes.", "A café by the harbour.", *SENTENCES[:4]]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def states():
    peer = open_peer(fetch_model(MINILM))
    return [peer.run(None, tokenize([text]))[0][0] for text in TEXTS]


@pytest.fixture(scope="module")
def server():
    with serving(MINILM, "--pooling", ORIGINAL) as started:
        yield started


@pytest.fixture(scope="module")
def embed(server):
    client = server.openai()
    return lambda given, **options: client.embeddings.create(model=MINILM, input=given, **options)


def vectors_of(response):
    assert [one.index for one in response.data] == list(range(len(response.data)))
    return np.array([one.embedding for one in response.data], np.float32)


def test_vectors_follow_the_models_pooling(embed, states):
    expected, response = (
        unit(np.array([rows.mean(axis=0) for rows in states])),
        embed(TEXTS, encoding_format="float"),
    )
    CreateEmbeddingResponse.model_validate(response.to_dict(), strict=True)
    np.testing.assert_allclose(vectors_of(response), expected, atol=1e-5)
    assert response.usage.prompt_tokens == sum(map(len, states))
    np.testing.assert_array_equal(vectors_of(embed(TEXTS)), vectors_of(response))  # In base64.
    np.testing.assert_allclose(vectors_of(embed(TEXTS, dimensions=9)), unit(expected[:, :9]), atol=1e-4)
    tokens = tokenize(TEXTS[:1])["input_ids"][0].tolist()
    np.testing.assert_array_equal(vectors_of(embed(tokens)), vectors_of(embed(TEXTS[0])))


def test_requests_share_batches_and_keep_their_bits(server, embed):
    alone = np.concatenate([vectors_of(embed(text)) for text in TEXTS])
    runs = server.metric("tilefuse_embedding_batch_inputs_count")
    with ThreadPoolExecutor(24) as pool:
        together = np.concatenate([vectors_of(one) for one in pool.map(embed, TEXTS * 8)])
    np.testing.assert_array_equal(together, np.tile(alone, (8, 1)))
    assert server.metric("tilefuse_embedding_batch_inputs_count") - runs < len(together)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "input"),
        ("word " * 300, {}, "256 tokens, but an input has 302"),
        ([[101, 99_999]], {}, "not this model's"),
        (["a"] * 2049, {}, "2048"),
        ("a", {"dimensions": 385}, "only 384"),
    ],
)
def test_a_refusal(embed, given, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        embed(given, **options)


def test_a_client_that_leaves_takes_its_inputs_along(server, embed):
    before = server.metric("tilefuse_embedding_batch_inputs_sum")
    with server.sending({"input": ["word " * 50] * 2048}, "/v1/embeddings"):
        wait_until(lambda: server.metric("tilefuse_embedding_batch_inputs_sum") > before)
    embed(["a"] * 200)
    assert server.metric("tilefuse_embedding_batch_inputs_sum") - before < 2048


def test_a_model_that_does_not_say_how_to_pool_needs_the_flag(states):
    with serving(fetch_model(MINILM)) as server:
        assert "--pooling" in server.log()
        assert (
            "--pooling" in server.http.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]
        )
        assert server.http.get("/v2/models/model/ready").json()["ready"]
    with serving(fetch_model(MINILM), "--pooling", "cls") as server:
        [one] = server.http.post("/v1/embeddings", json={"input": TEXTS[0]}).json()["data"]
        np.testing.assert_allclose(one["embedding"], unit(states[0][0]), atol=1e-5)


def save_pooling(folder, config, *modules):
    listed = [
        {"path": name, "type": f"sentence_transformers.models.{name}"} for name in ("Pooling", *modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "Pooling").mkdir()
    (folder / "Pooling" / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, [8, 2]),
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}, [8]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [4]),
        ({"pooling_mode_weightedmean_tokens": True}, [0.5]),
        ({"pooling_mode": "lasttoken"}, [-3]),
    ],
)
def test_each_mode_of_pooling(tmp_path, config, expected):
    save_pooling(tmp_path, config)
    pooling = read_pooling(ModelFiles(tmp_path))
    assert (
        pooling(np.array([[8], [0], [3], [-3]], np.float32)).tolist() == expected and not pooling.normalizes
    )


def test_a_folders_pooling_that_is_not_implemented_is_refused(tmp_path):
    save_pooling(tmp_path, {"pooling_mode_mean_tokens": True}, "Dense")
    (tmp_path / "model.onnx").symlink_to(fetch_model(MINILM))
    assert "the module Dense" in refusal(tmp_path)
