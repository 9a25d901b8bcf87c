"""Each architecture gives the logits and the tokens of transformers."""

import json

import numpy as np
import pytest
import tilefuse
from safetensors.numpy import save_file
from tilefuse.checkpoints._architectures import ARCHITECTURES, MULTIMODAL

from models.llama import export
from tests.python.checkpoints.running import logits_of, tokens_of
from tests.python.checkpoints.variants import (
    PROMPT,
    VARIANTS,
    YARN,
    recorded,
    weights_of,
    write_checkpoint,
    write_variant,
)

pytestmark = pytest.mark.filterwarnings("error")  # Such as that a cache cannot be paged.
each_variant = pytest.mark.parametrize("name", VARIANTS)


def assert_recorded_logits(model, name):
    expected = recorded()[name]
    last = logits_of(model, PROMPT + expected["tokens"][:-1])[-1]
    np.testing.assert_allclose(last[: len(expected["logits"])], expected["logits"], atol=1e-4)


def test_every_architecture_has_a_variant():
    assert {config["model_type"] for config in VARIANTS.values()} == {*ARCHITECTURES, *MULTIMODAL}


@each_variant
def test_logits(tmp_path, name):
    assert_recorded_logits(write_variant(tmp_path, name), name)


@each_variant
def test_the_exported_file_stands_alone(tmp_path, name):
    model = export(write_variant(tmp_path / "checkpoint", name), tmp_path / "export")
    (tmp_path / "checkpoint" / "model.safetensors").unlink()
    assert_recorded_logits(model, name)


@each_variant
def test_tokens_alone_in_a_batch_in_chunks_and_with_drafts(tmp_path, name):
    plan, expected = tilefuse.compile(write_variant(tmp_path, name)), recorded()[name]["tokens"]
    assert tilefuse.Generator(plan, threads=1).context_length == 64
    assert tokens_of(plan) == [expected]
    _, own, later = tokens_of(plan, [PROMPT[:3], PROMPT, PROMPT + expected[:4]])
    assert (own, later[:-4]) == (expected, expected[4:])
    assert tokens_of(plan, prompt_chunk=3, kv_block_size=4) == [expected]
    assert tokens_of(plan, speculate=3) == [expected]


@each_variant
def test_tokens_on_two_ranks(tmp_path, name):
    plan = tilefuse.compile(write_variant(tmp_path, name), tensor_parallel=2)
    assert (plan.ranks, tokens_of(plan)) == (2, [recorded()[name]["tokens"]])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_other_floats(tmp_path, dtype):
    weights = {name: value.astype(dtype) for name, value in weights_of("mixtral").items()}
    assert_recorded_logits(write_checkpoint(tmp_path, VARIANTS["mixtral"], weights), "mixtral")


def test_only_the_shards_of_the_index_count(tmp_path):
    write_variant(tmp_path, "mixtral")
    (tmp_path / "model.safetensors").rename(tmp_path / "model-stale.safetensors")
    stored = weights_of("mixtral") | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    shards = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file({name: stored[name] for name in stored if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_recorded_logits(tmp_path, "mixtral")


def test_tensors_need_not_be_aligned(tmp_path):
    file = write_variant(tmp_path, "mixtral") / "model.safetensors"
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    file.write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    assert_recorded_logits(tmp_path, "mixtral")


def test_a_tied_head_may_be_stored_and_layers_for_drafts_are_left_out(tmp_path):
    weights = weights_of("qwen3_5")
    weights |= {"lm_head.weight": weights["model.language_model.embed_tokens.weight"].copy()}
    weights |= {"mtp.fc.weight": np.ones((32, 64), np.float32)}
    assert_recorded_logits(write_checkpoint(tmp_path, VARIANTS["qwen3_5"], weights), "qwen3_5")


def test_yarn_lengthens_the_context(tmp_path):
    plan = tilefuse.compile(write_variant(tmp_path, "qwen2", rope_scaling=YARN | {"factor": 6}))
    assert tilefuse.Generator(plan, threads=1).context_length == 96
