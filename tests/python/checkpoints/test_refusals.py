"""Every setting and every tensor of a checkpoint is used, known to be harmless, or refused by name."""

import json

import ml_dtypes
import numpy as np
import pytest
import tilefuse
from safetensors.numpy import save_file
from tilefuse.checkpoints import Checkpoint

from models.llama import export
from tests.python.checkpoints.running import logits_of
from tests.python.checkpoints.variants import (
    FULL,
    LONGROPE,
    SLIDING,
    VARIANTS,
    YARN,
    weights_of,
    write_checkpoint,
    write_variant,
)
from tests.python.common import DECODER, raises

LAYER = "model.layers.0"


def configured(folder, config):
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return Checkpoint(folder)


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
    model = configured(tmp_path, config | {"num_attention_heads": 64}).decoder
    attention, mlp = model.layers[0]
    assert (model.vocabulary, mlp.width, model.positions, attention.kv_heads, attention.window) == expected
    assert (len(model.layers), attention.head_size, model.epsilon, model.is_tied) == (32, 64, 1e-6, False)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"_name_or_path": "x", "torch_dtype": "bfloat16", "rope_scaling": None, "novel": None}),
        ("qwen2", {"use_mrope": False, "use_sliding_window": False, "max_window_layers": 21}),
        ("mixtral", {"router_jitter_noise": 0.01, "output_router_logits": False, "sliding_window": None}),
        ("gemma2", {"cache_implementation": "hybrid", "sliding_window_size": 5}),
        ("phi3", {"auto_map": {"AutoConfig": "own.Config"}, "lm_head_bias": False, "embd_pdrop": 0.0}),
        ("lfm2", {"block_dim": 32, "conv_dim_out": 32, "block_use_xavier_init": True, "use_pos_enc": True}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 16, "swiglu_limit": 7.0}),
        ("qwen3_5_moe_text", {"mamba_ssm_dtype": "float32", "mlp_only_layers": [], "attn_output_gate": True}),
    ],
)
def test_the_harmless_keys_of_published_checkpoints(tmp_path, name, settings):
    expected = logits_of(write_variant(tmp_path / "plain", name))
    np.testing.assert_array_equal(logits_of(write_variant(tmp_path / "more", name, **settings)), expected)


UNSUPPORTED = [
    ("llama", {"never_heard_of": False}),
    ("llama", {"model_type": "bloom"}),
    ("llama", {"hidden_act": "tanh"}),
    ("llama", {"partial_rotary_factor": 0.5}),
    ("llama", {"rope_scaling": {"rope_type": "proportional"}}),
    ("llama", {"rope_scaling": YARN | {"extrapolation_factor": 2}}),
    ("llama", {"rope_parameters": {FULL: {"rope_theta": 5}}}),
    ("llama", {"is_causal": False}),
    ("llama", {"sliding_window": 3}),
    ("mixtral_fused", {"layer_types": [SLIDING, FULL]}),
    ("olmo2", {"clip_qkv": 8}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("gemma3_text", {"rope_parameters": {"rope_type": "linear"}}),
    ("gemma3", {"audio_config": {}}),
    ("qwen3_5_text", {"attn_output_gate": False}),
    ("lfm2", {"block_use_swiglu": False}),
]
INVALID = [
    ("llama", {"model_type": None}),
    ("llama", {"rms_norm_eps": "small"}),
    ("llama", {"num_hidden_layers": 10**9}),
    ("llama", {"num_key_value_heads": 3}),
    ("llama", {"rope_scaling": {"type": "linear"}}),
    ("llama", {"quantization_config": {"bits": 4}}),
    ("mistral", {"sliding_window": 0}),
    ("qwen2", {"layer_types": [SLIDING, FULL]}),
    ("lfm2", {"layer_types": ["conv"]}),
    ("mixtral", {"num_experts_per_tok": 5}),
    ("phi3", {"rope_scaling": LONGROPE}),
    ("smollm3", {"no_rope_layers": [1]}),
]


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [*(("unsupported", *case) for case in UNSUPPORTED), *(("invalid_model", *case) for case in INVALID)],
    ids=str,
)
def test_a_setting_is_named_before_any_weight_is_read(tmp_path, kind, name, settings):
    with raises(kind, next(iter(settings))):
        configured(tmp_path, VARIANTS[name] | settings)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({}, {f"{LAYER}.self_attn.q_norm.weight": np.ones(8)}, "q_norm"),
        ({}, {f"{LAYER}.mlp.up_proj.bias": np.ones(64)}, "up_proj.bias"),
        ({}, {f"{LAYER}.mlp.up_proj.weight_scale": np.ones(1)}, "up_proj.weight_scale"),
        ({}, {"lm_head.weight": np.ones((64, 32), np.int8)}, "I8"),
        ({}, {"lm_head.weight": np.ones((64, 32), ml_dtypes.float8_e4m3fn)}, "F8_E4M3"),
        ({"attention_bias": True}, {}, "no tensor .*q_proj.bias"),
        ({"num_key_value_heads": 1}, {}, r"k_proj.weight has the shape \[16, 32\]"),
        ({"tie_word_embeddings": True}, {}, "lm_head.weight differs"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_and_an_earlier_export_stays(
    tmp_path, settings, tensors, message
):
    folder = export(write_variant(tmp_path, "llama"), tmp_path / "out").parent
    before = {file: file.read_bytes() for file in folder.iterdir()}
    write_checkpoint(tmp_path, VARIANTS["llama"] | settings, weights_of("llama") | tensors)
    with pytest.raises(tilefuse.Error, match=message):
        tilefuse.compile(tmp_path)
    with pytest.raises(tilefuse.Error, match=message):
        export(tmp_path, folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(16)


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "header is longer"),
        (b"\xff" * 100, "header is longer"),
        (b"version https://git-lfs", "Git LFS"),
        (b"\x02" + bytes(7) + b"{[", "not JSON"),
        (with_header([]), "not a JSON object"),
        (with_header({"a": 1}), "'a' has no type"),
        (with_header({"a": entry(shape=[-2])}), "'a' has no type and shape"),
        (with_header({"a": entry(offsets=[0, 4])}), "offsets of 'a'"),
        (with_header({"a": entry(offsets=[-8, 0])}), "offsets of 'a'"),
        (with_header({"a": entry(offsets=[12, 20])}), "cut short"),
        (with_header({"a": entry(), "b": entry(offsets=[4, 12])}), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file(tmp_path, content, message):
    (write_variant(tmp_path, "llama") / "model.safetensors").write_bytes(content)
    with raises("invalid_model", f"model.safetensors.*{message}"):
        tilefuse.compile(tmp_path)


@pytest.mark.parametrize(
    ("shards", "kind", "message"),
    [
        (["../a.safetensors"], "invalid_model", "not a safetensors file beside"),
        (["pytorch_model.bin"], "invalid_model", "not a safetensors file beside"),
        ([1], "invalid_model", "weight_map"),
        (["a.safetensors", "c.safetensors"], "io", "has no c.safetensors"),
        (["a.safetensors", "b.safetensors"], "invalid_model", "twice"),
    ],
)
def test_a_faulty_index(tmp_path, shards, kind, message):
    configured(tmp_path, VARIANTS["llama"])
    for name in "ab":
        save_file(weights_of("llama"), tmp_path / f"{name}.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict(enumerate(shards))})
    )
    with raises(kind, message):
        tilefuse.compile(tmp_path)


def test_folders_without_a_usable_checkpoint(tmp_path):
    with raises("io", "has no config.json"):
        tilefuse.compile(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with raises("invalid_model", "config.json is not JSON"):
        tilefuse.compile(tmp_path)
    (write_variant(tmp_path, "llama") / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with raises("unsupported", "pickle"):
        tilefuse.compile(tmp_path)
    (write_variant(tmp_path, "llama") / "adapter_config.json").write_text("{}")
    with raises("unsupported", "adapter"):
        tilefuse.compile(tmp_path)


def test_options_that_do_not_suit_the_model(tmp_path):
    for model in DECODER, write_variant(tmp_path, "llama"):
        with raises("invalid_argument", "revision"):
            tilefuse.compile(model, revision="main")
    with raises("invalid_argument", "data_folder"):
        tilefuse.compile(tmp_path, data_folder=tmp_path)
