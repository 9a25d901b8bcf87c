"""`models.llama` exports what a checkpoint says, or refuses it."""

import json

import ml_dtypes
import numpy as np
import pytest
import tilefuse
from safetensors.numpy import save_file

from models.checkpoint import EMBEDDING, HEAD, Checkpoint, UnsupportedCheckpointError
from models.llama import export

CONFIG = {
    "model_type": "llama",
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
LAYER = "model.layers.0"
ATTENTION = {f"self_attn.{part}_proj": (16, 16) for part in "qkvo"}
MLP = {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]


def make_weights(biased=()):
    shapes = {EMBEDDING: (20, 16), HEAD: (20, 16), "model.norm.weight": (16,)}
    shapes |= {f"{LAYER}.{name}_layernorm.weight": (16,) for name in ("input", "post_attention")}
    shapes |= {f"{LAYER}.{name}.weight": shape for name, shape in (ATTENTION | MLP).items()}
    shapes |= {f"{LAYER}.{name}.bias": (ATTENTION | MLP)[name][:1] for name in biased}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}


def reference_logits(weights, base=10000, window=None, epsilon=1e-6):
    weights = {name: value.astype(np.float64) for name, value in weights.items()}
    positions = np.arange(len(PROMPT))

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * weights[f"{name}.weight"]

    def linear(name, x):
        return x @ weights[f"{LAYER}.{name}_proj.weight"].T + weights.get(f"{LAYER}.{name}_proj.bias", 0)

    def rotated(heads):
        return (heads[..., :4] + 1j * heads[..., 4:]) * np.exp(
            1j * positions[:, None] / base ** (np.arange(4) / 4)
        )

    x = weights[EMBEDDING][PROMPT]
    normed = norm(f"{LAYER}.input_layernorm", x)
    q, k, v = (linear(f"self_attn.{part}", normed).reshape(-1, 2, 8).swapaxes(0, 1) for part in "qkv")
    distance = positions[:, None] - positions
    shares = (
        np.exp((rotated(q) @ rotated(k).conj().mT).real / 8**0.5)
        * (distance >= 0)
        * (distance < (window or 99))
    )
    x = x + linear("self_attn.o", (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, 16))
    normed = norm(f"{LAYER}.post_attention_layernorm", x)
    gate = linear("mlp.gate", normed)
    x = x + linear("mlp.down", gate / (1 + np.exp(-gate)) * linear("mlp.up", normed))
    return norm("model.norm", x) @ weights.get(HEAD, weights[EMBEDDING]).T


@pytest.fixture
def write(tmp_path):
    def run(settings=None, weights=None):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | (settings or {})), encoding="utf-8-sig")
        save_file(weights or make_weights(), tmp_path / "model.safetensors")
        return str(tmp_path)

    return run


@pytest.fixture
def logits(tmp_path):
    def run(folder):
        empty = np.zeros((1, 2, 0, 8), np.float32)
        inputs = {"input_ids": np.array([PROMPT]), "attention_mask": np.ones((1, len(PROMPT)), np.int64)}
        inputs |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
        return tilefuse.Session(tilefuse.compile(export(folder, tmp_path / "out"))).run(inputs)["logits"][0]

    return run


@pytest.mark.parametrize(
    ("settings", "biased", "reference"),
    [
        ({"_name_or_path": "x", "torch_dtype": "bfloat16", "rope_scaling": None, "novel": None}, [], {}),
        ({"attention_bias": True, "rms_norm_eps": 0.1}, ATTENTION, {"epsilon": 0.1}),
        ({"mlp_bias": True, "rope_theta": 50}, MLP, {"base": 50}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, [], {"base": 50}),
        ({"model_type": "mistral", "sliding_window": 3}, [], {"window": 3}),
        (
            {"model_type": "qwen2", "sliding_window": 3, "layer_types": ["full_attention"]},
            [*ATTENTION][:3],
            {},
        ),
    ],
)
def test_settings_reach_the_logits(write, logits, settings, biased, reference):
    weights = make_weights(biased)
    np.testing.assert_allclose(
        logits(write(settings, weights)), reference_logits(weights, **reference), atol=1e-4
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "llama"}, (32000, 11008, 2048, 64, None)),
        ({"model_type": "mistral"}, (32000, 14336, 131072, 8, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (32000, 14336, 131072, 8, None)),
        ({"model_type": "qwen2"}, (151936, 22016, 32768, 32, None)),
        ({"model_type": "qwen2", "num_key_value_heads": None}, (151936, 22016, 32768, 64, None)),
    ],
)
def test_what_is_left_out_has_transformers_default(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 64}))
    model = Checkpoint(str(tmp_path))
    assert (model.vocabulary, model.mlp_width, model.positions, model.kv_heads, model.window) == expected
    assert (model.layers, model.head_size, model.epsilon, model.is_tied) == (32, 64, 1e-6, False)


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization_config": {"quant_method": "fp8"}},
        {"never_heard_of": False},
        {"auto_map": {"AutoModelForCausalLM": "own.Model"}},
        {"model_type": "gemma"},
        {"hidden_act": "gelu"},
        {"partial_rotary_factor": 0.5},
        {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_type": "default"}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5}}},
        {"is_causal": False},
        {"sliding_window": 3},
        {"sliding_window": 0, "model_type": "mistral"},
        {"layer_types": ["full_attention"], "model_type": "mistral"},
        {"layer_types": ["sliding_attention"], "model_type": "qwen2"},
        {"use_sliding_window": True, "model_type": "qwen2"},
        {"rms_norm_eps": "small"},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_named(write, settings):
    with pytest.raises(UnsupportedCheckpointError, match=next(iter(settings))):
        Checkpoint(write(settings))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({}, {f"{LAYER}.self_attn.q_norm.weight": np.ones(8)}, "q_norm"),
        ({}, {f"{LAYER}.mlp.up_proj.bias": np.ones(24)}, "up_proj.bias"),
        ({}, {HEAD: np.ones((20, 16), np.int8)}, "I8"),
        ({}, {HEAD: np.ones((20, 16), ml_dtypes.float8_e4m3fn)}, "F8_E4M3"),
        ({"attention_bias": True}, {}, "no tensor .*q_proj.bias"),
        ({"num_key_value_heads": 1}, {}, r"k_proj.weight has the shape \[16, 16\]"),
        ({"tie_word_embeddings": True}, {}, "lm_head.weight differs"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_and_an_earlier_export_stays(
    write, tmp_path, settings, tensors, message
):
    folder = export(write(), tmp_path / "out").parent
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(UnsupportedCheckpointError, match=message):
        export(write(settings, make_weights() | tensors), folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_only_the_shards_of_the_index_count(write, logits, tmp_path):
    weights = make_weights()
    del weights[HEAD]
    folder = write({"tie_word_embeddings": True})
    (tmp_path / "model.safetensors").rename(tmp_path / "model-stale.safetensors")
    stored = weights | {f"{LAYER}.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file({name: stored[name] for name in stored if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_allclose(logits(folder), reference_logits(weights), atol=1e-4)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UnsupportedCheckpointError, match="adapter"):
        logits(folder)
