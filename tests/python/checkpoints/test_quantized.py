"""A quantized checkpoint gives the logits of its twin in floats, and its plan holds the codes."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
import tilefuse as package

from models.llama import export
from tests.python.checkpoints.running import logits_of, tokens_of
from tests.python.checkpoints.variants import VARIANTS, weights_of, write_checkpoint
from tests.python.common import raises

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = ml_dtypes.float8_e4m3fn


def packed(codes, bits, word=np.int32):
    """Along the last axis, with the first code in the lowest bits."""
    each = 8 * np.dtype(word).itemsize // bits
    words = codes.reshape(*codes.shape[:-1], -1, each).astype(np.int64) << bits * np.arange(each)
    return words.sum(-1).astype(word)


def scales_of(random, shape, block, size):
    """One for each block, and the same for each weight. float16 holds them exactly."""
    grid = [math.ceil(length / extent) for length, extent in zip(shape, block)]
    scales = (size * random.uniform(0.5, 1, grid)).astype(np.float16)
    return scales, spread(scales, shape, block)


def spread(values, shape, block):
    return values.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]].astype(np.float32)


def integers(random, shape, bits, group, is_scattered=False, is_symmetric=False):
    """Unsigned codes, zero points, scales, each input's group, and the weights that they stand for."""
    groups = np.arange(shape[1]) // group
    groups = random.permutation(groups) if is_scattered else groups
    codes, (scales, _) = random.integers(0, 2**bits, shape), scales_of(random, shape, (1, group), 2.0**-bits)
    zeros = (
        np.full(scales.shape, 2 ** (bits - 1)) if is_symmetric else random.integers(0, 2**bits, scales.shape)
    )
    return codes, zeros, scales, groups.astype(np.int32), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, group=16, is_scattered=False, version="gptq"):
    def quantize(random, shape):
        size = group if group > 0 else shape[1]
        codes, zeros, scales, groups, weight = integers(random, shape, bits, size, is_scattered)
        zeros = (zeros - (version == "gptq")) % 2**bits
        parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T, bits), "scales": scales.T}
        return parts | {"g_idx": groups}, weight

    config = {"bits": bits, "group_size": group, "desc_act": is_scattered, "checkpoint_format": version}
    return {"quant_method": "gptq", "sym": False, "damp_percent": 0.1, **config}, quantize


def awq():
    def interleaved(codes):
        return packed(codes.T.reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]], 4)[..., 0]

    def quantize(random, shape):
        codes, zeros, scales, _, weight = integers(random, shape, 4, 16)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weight

    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 16,
        "version": "gemm",
        "zero_point": True,
    }, quantize


def eight_bits(part, block, dtype=E4M3):
    """A block's extent of None is the whole axis."""

    def quantize(random, shape):
        codes = random.uniform(-100, 100, shape).astype(dtype)
        scales, factors = scales_of(random, shape, [one or size for one, size in zip(block, shape)], 0.005)
        scales = scales.astype(np.float32).reshape(scales.shape if any(block) else ())
        parts = {"weight": codes, part: scales, "input_scale": np.ones(1, np.float32)}
        return parts, codes.astype(np.float32) * factors

    return quantize


def compressed(layout, quantize, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    config = {"format": f"{layout}-quantized", "config_groups": groups, "quantization_status": "compressed"}
    return {"quant_method": "compressed-tensors", "ignore": ["lm_head"], **config}, quantize


def packed_integers(bits, is_symmetric=True, is_scattered=False):
    def quantize(random, shape):
        codes, zeros, scales, groups, weight = integers(random, shape, bits, 16, is_scattered, is_symmetric)
        parts = {
            "weight_packed": packed(codes, bits),
            "weight_scale": scales,
            "weight_shape": np.array(shape),
        }
        parts |= {} if is_symmetric else {"weight_zero_point": packed(zeros.T, bits).T}
        return parts | ({"weight_g_idx": groups} if is_scattered else {}), weight

    return compressed(
        "pack", quantize, num_bits=bits, strategy="group", group_size=16, symmetric=is_symmetric
    )


def nvfp4(random, shape):
    codes, divisor = random.integers(0, 16, shape), np.float32([2 ** random.integers(6, 8)])
    scales = random.uniform(4, 8, (shape[0], shape[1] // 16)).astype(E4M3)
    parts = {
        "weight_packed": packed(codes, 4, np.uint8),
        "weight_scale": scales,
        "weight_global_scale": divisor,
    }
    return parts, E2M1[codes] * spread(scales, shape, (1, 16)) / divisor


def mxfp4(random, shape):
    codes, exponents = random.integers(0, 16, shape), random.integers(-5, -2, (*shape[:-1], shape[-1] // 32))
    parts = {"weight_packed": packed(codes, 4, np.uint8), "weight_scale": (exponents + 127).astype(np.uint8)}
    return parts, E2M1[codes] * 2.0 ** exponents.repeat(32, -1)


def mxfp8(random, shape):
    codes = random.uniform(-100, 100, shape).astype(E4M3)
    exponents = random.integers(-9, -7, (shape[0], shape[1] // 32))
    parts = {"weight": codes, "weight_scale": (exponents + 127).astype(np.uint8)}
    return parts, codes.astype(np.float32) * 2.0 ** exponents.repeat(32, -1)


def by_shape(config, usual, widening):
    """A mixture, in which the layers with more outputs than inputs have another format."""
    return config, lambda random, shape: (widening if shape[0] > shape[1] else usual)[1](random, shape)


FP4 = {"type": "float", "num_bits": 4}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FORMATS = {
    "gptq": gptq(),
    "gptq_v2": gptq(version="gptq_v2"),
    "gptq_8_bits_by_channel": gptq(8, -1),
    "gptq_2_bits": gptq(2),
    "gptq_desc_act": gptq(is_scattered=True),
    "awq": awq(),
    "fp8_blocks": (FP8 | {"weight_block_size": [16, 16]}, eight_bits("weight_scale_inv", (16, 16))),
    "fp8_partial_blocks": (FP8 | {"weight_block_size": [24, 24]}, eight_bits("weight_scale_inv", (24, 24))),
    "fp8_tensor": (FP8, eight_bits("weight_scale", (None, None))),
    "fbgemm_fp8": ({"quant_method": "fbgemm_fp8"}, eight_bits("weight_scale", (1, None))),
    "float_channels": compressed("float", eight_bits("weight_scale", (1, None)), type="float"),
    "naive_blocks": compressed(
        "naive", eight_bits("weight_scale", (8, 16)), type="float", block_structure=[8, 16]
    ),
    "int_channels": compressed("int", eight_bits("weight_scale", (1, None), np.int8), strategy="channel"),
    "pack_4": packed_integers(4),
    "pack_8": packed_integers(8),
    "pack_zero_points": packed_integers(4, is_symmetric=False),
    "pack_actorder": packed_integers(4, is_scattered=True),
    "nvfp4": compressed("nvfp4-pack", nvfp4, **FP4, strategy="tensor_group", group_size=16),
    "mxfp4": compressed("mxfp4-pack", mxfp4, **FP4, strategy="group", group_size=32),
    "mxfp8": compressed("mxfp8", mxfp8, type="float", strategy="group", group_size=32),
}
OVERRIDES = {"dynamic": {"+:.*(gate|up)_proj|w[13]": {"bits": 8, "group_size": 8}, "-:lm_head": {}}}
GROUPS = {name: FORMATS[name][0]["config_groups"]["group_0"] for name in ("nvfp4", "naive_blocks")}
MIXTURE = FORMATS["nvfp4"][0] | {"format": "mixed-precision", "config_groups": GROUPS}
FORMATS["gptq_mixed"] = by_shape(FORMATS["gptq"][0] | OVERRIDES, gptq(), gptq(8, 8))
FORMATS["mixed_precision"] = by_shape(MIXTURE, FORMATS["nvfp4"], FORMATS["naive_blocks"])


def is_projection(name):
    return name.endswith(".weight") and (name.split(".")[-2].endswith("_proj") or ".experts." in name)


def write_twins(folder, variant, config, quantize, is_quantized=is_projection):
    random, floats, codes = np.random.default_rng(0), weights_of(variant), {}
    for name, weight in floats.items():
        if not is_quantized(name):
            codes[name] = weight
            continue
        parts, weight = quantize(random, weight.shape)
        floats[name] = weight.astype(np.float32)
        stem = name.removesuffix("weight")
        codes |= {stem + part: value for part, value in parts.items()}
    quantized = write_checkpoint(folder / "codes", VARIANTS[variant] | {"quantization_config": config}, codes)
    return quantized, write_checkpoint(folder / "floats", VARIANTS[variant], floats)


@pytest.fixture
def assert_twins(tilefuse, tmp_path):
    def check(quantized, floats):
        np.testing.assert_allclose(logits_of(quantized), logits_of(floats), atol=1e-4)
        plans = [package.compile(folder) for folder in (quantized, floats)]
        assert tokens_of(plans[0]) == tokens_of(plans[1])
        assert tokens_of(package.compile(quantized, tensor_parallel=2)) == tokens_of(plans[1])
        reports = []
        for plan in plans:
            plan.save(tmp_path / "model.plan")
            reports.append(json.loads(tilefuse("inspect", "model.plan", "--json").stdout))
        assert "Dequantize" not in {step["op"] for step in reports[0]["steps"]}
        assert reports[0]["weight_bytes"] < 0.6 * reports[1]["weight_bytes"]

    return check


@pytest.mark.parametrize("variant", ["qwen2", "mixtral"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format(tmp_path, assert_twins, name, variant):
    assert_twins(*write_twins(tmp_path, variant, *FORMATS[name]))


@pytest.mark.parametrize(("name", "variant"), [("gptq_desc_act", "phi3"), ("fp8_blocks", "qwen3_next")])
def test_fused_projections(tmp_path, assert_twins, name, variant):
    assert_twins(*write_twins(tmp_path, variant, *FORMATS[name]))


def test_a_quantized_embedding_that_is_also_the_head(tmp_path, assert_twins):
    def is_matrix(name):
        return is_projection(name) or "embed_tokens" in name

    assert_twins(*write_twins(tmp_path, "llama_tied", *FORMATS["pack_4"], is_matrix))


def is_fused_experts(name):
    return name.endswith("_proj")


def test_the_mxfp4_of_gpt_oss(tmp_path, assert_twins):
    def quantize(random, shape):
        experts, inputs, outputs = shape
        parts, weight = mxfp4(random, (experts, outputs, inputs))
        blocks = parts["weight_packed"].reshape(experts, outputs, -1, 16)
        return {"_blocks": blocks, "_scales": parts["weight_scale"]}, weight.swapaxes(1, 2)

    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    assert_twins(*write_twins(tmp_path, "gpt_oss", config, quantize, is_fused_experts))


def test_fused_experts_in_fp8(tmp_path, assert_twins):
    config, quantize_one = FORMATS["fp8_blocks"]

    def quantize(random, shape):
        parts, weights = zip(*(quantize_one(random, shape[1:]) for _ in range(shape[0])))
        names = {"": "weight", "_scale_inv": "weight_scale_inv"}
        return {own: np.stack([one[name] for one in parts]) for own, name in names.items()}, np.stack(weights)

    assert_twins(*write_twins(tmp_path, "mixtral_fused", config, quantize, is_fused_experts))


def test_an_export_keeps_the_codes(tmp_path):
    quantized, floats = write_twins(tmp_path, "mixtral", *FORMATS["awq"])
    np.testing.assert_allclose(logits_of(export(quantized, tmp_path / "out")), logits_of(floats), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "kind", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "unsupported", "quant_method .* 'bitsandbytes'"),
        ("gptq", {"bits": 3}, "unsupported", "bits .* is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "unsupported", "checkpoint_format"),
        ("gptq", {"rotation": "hadamard"}, "unsupported", "sets 'rotation'"),
        ("gptq", {"bits": 8}, "invalid_model", "qweight has the shape"),
        ("gptq", {"group_size": 8}, "invalid_model", "scales has 2 scales for 32"),
        ("awq", {"version": "gemv"}, "unsupported", "version .* 'gemv'"),
        ("awq", {"quant_method": "fp8"}, "unsupported", "sets 'bits'"),
        ("fp8_blocks", {"weight_block_size": [16]}, "invalid_model", "weight_block_size"),
        ("pack_4", {"format": "marlin-24"}, "unsupported", "format .* 'marlin-24'"),
        ("pack_4", {"transform_config": {"config_groups": {}}}, "unsupported", "transform_config"),
        ("pack_4", {"sparsity_config": {"format": "sparse-bitmask"}}, "unsupported", "sparsity_config"),
    ],
)
def test_refusals(tmp_path, name, settings, kind, message):
    config, quantize = FORMATS[name]
    with raises(kind, message):
        package.compile(write_twins(tmp_path, "llama", config | settings, quantize)[0])
