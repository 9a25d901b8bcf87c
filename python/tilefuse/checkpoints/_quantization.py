"""Reads a quantization_config. Only the weights are quantized here: activations and the cache are not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Optional

from tilefuse.checkpoints import _codes
from tilefuse.checkpoints._codes import UNSIGNED, Schemes
from tilefuse.checkpoints._settings import Settings
from tilefuse.checkpoints._weights import Linear, Matrix

# Gives None for a layer that the checkpoint keeps in floats.
Reader = Callable[[Linear], Optional[Matrix]]
# Which layers are quantized. Their tensors tell that too.
LAYER_LISTS = "modules_*", "ignore", "ignored_layers", "targets", "lm_head", "dequantize"


@dataclass(frozen=True)
class Quantization:
    method: str
    read: Reader


def _add_group(schemes: Schemes, settings: Settings, default: int = -1) -> None:
    if (group := settings.size("group_size", default, least=-1)) > 0:
        schemes.groups.add(group)


def _add_block(schemes: Schemes, settings: Settings, key: str) -> None:
    if block := settings.integers(key):
        if len(block) != 2 or min(block) < 1:
            raise settings.refusal(key, "two sizes")
        schemes.row_blocks.add(block[0])
        schemes.groups.add(block[1])


def _mxfp4(_: Settings) -> Reader:
    return lambda linear: _codes.mxfp4_blocks(linear) if "blocks" in linear else None


def _scaled(schemes: Schemes) -> Reader:
    def read(linear: Linear) -> Matrix | None:
        # Despite its name, weight_scale_inv multiplies the codes too.
        part = next((part for part in ("weight_scale_inv", "weight_scale") if part in linear), None)
        return _codes.scaled_codes(linear, schemes, part) if part else None

    return read


def _fp8(settings: Settings) -> Reader:
    schemes = Schemes()
    _add_block(schemes, settings, "weight_block_size")
    settings.ignore("fmt", "scale_fmt", "activation_*", "*_per_tensor", "kv_cache_scheme")
    return _scaled(schemes)


def _gptq(settings: Settings) -> Reader:
    schemes, bits = Schemes(), settings.choice("bits", [4, *UNSIGNED.keys() - {4}])
    for layers in [settings, *settings.sections("dynamic")]:
        layers.add_defaults(bits=bits)
        schemes.bits.add(int(layers.choice("bits", list(UNSIGNED))))
        _add_group(schemes, layers, 128)
    settings.add_defaults(checkpoint_format=settings.take("format"))
    is_first_version = settings.choice("checkpoint_format", ["gptq", "gptq_v2"]) == "gptq"
    settings.require(pack_dtype="int32", is_marlin_format=False)
    # The zero points and g_idx hold the effect of the first three. The rest are for tools and kernels.
    settings.ignore(
        "sym", "desc_act", "static_groups", "act_group_aware", "true_sequential", "damp_*", "meta"
    )
    settings.ignore("dataset", "tokenizer", "batch_size", "pad_token_id", "model_*", "*block*", "*exllama*")
    settings.ignore("use_cuda_fp16", "max_input_length", "backend", "method", "pack_impl", "hyb_act")
    return lambda linear: _codes.gptq(linear, schemes, int(is_first_version)) if "qweight" in linear else None


def _awq(settings: Settings) -> Reader:
    schemes = Schemes()
    settings.require(bits=4, zero_point=True, pack_dtype="int32", desc_act=False)
    for key in "version", "format", "checkpoint_format":
        settings.choice(key, ["gemm", "GEMM"])
    _add_group(schemes, settings, 128)
    settings.ignore("backend", "do_fuse", "fuse_max_seq_len", "exllama_config", "sym", "meta")
    return lambda linear: _codes.awq(linear, schemes) if "qweight" in linear else None


def _compressed_tensors(settings: Settings) -> Reader:
    schemes = Schemes()
    formats = [f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")]
    formats += ["mxfp8-quantized", "mixed-precision"]
    settings.choice("format", formats)
    settings.choice("quantization_status", ["compressed", "frozen"])
    settings.require(transform_config={})
    settings.section("sparsity_config").require(format="dense")
    for group in settings.sections("config_groups"):
        group.choice("format", formats)
        weights = group.section("weights")
        is_integer = weights.choice("type", ["int", "float"]) == "int"
        schemes.bits.add(int(weights.choice("num_bits", [8, 4, 2] if is_integer else [8, 4])))
        weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"])
        _add_group(schemes, weights)
        _add_block(schemes, weights, "block_structure")
        weights.require(dynamic=False)
        weights.ignore("symmetric", "actorder", "observer*", "*_dtype")
        weights.refuse_unread()
        group.ignore("targets", "*_activations")
        group.refuse_unread()
    settings.ignore("kv_cache_scheme", "global_compression_ratio", "version")
    return _scaled(schemes)


METHODS: dict[str, Callable[[Settings], Reader]] = {
    "mxfp4": _mxfp4,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}


def read_quantization(config: Settings) -> Quantization | None:
    config.add_defaults(quantization_config=config.take("compression_config"))
    if "quantization_config" not in config:
        return None
    settings = config.section("quantization_config")
    if "quant_method" not in settings:
        raise settings.refusal("quant_method", " or ".join(map(repr, METHODS)))
    method = settings.choice("quant_method", list(METHODS))
    read = METHODS[method](settings)
    settings.ignore(*LAYER_LISTS)
    settings.refuse_unread()
    return Quantization(method, read)
