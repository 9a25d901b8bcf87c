"""How each quantized format lays out a layer's codes, scales and zero points."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from tilefuse.checkpoints._graph import TILEFUSE, Operand
from tilefuse.checkpoints._safetensors import FLOATS, Array
from tilefuse.checkpoints._settings import invalid, unsupported
from tilefuse.checkpoints._weights import Linear, Matrix, Shape

UNSIGNED = {2: TensorProto.UINT2, 4: TensorProto.UINT4, 8: TensorProto.UINT8}
FLOAT8 = "F8_E4M3", "F8_E5M2"
EXPONENTS = "U8", "F8_E8M0"
WORDS = ["I32"]
WORD_BITS = 32
MX_BLOCK = 32


@dataclass
class Schemes:
    """What the configuration names. Layers may differ, and each one's shapes tell which applies to it."""

    bits: set[int] = field(default_factory=set)
    row_blocks: set[int] = field(default_factory=set)  # How many outputs share a scale.
    groups: set[int] = field(default_factory=set)  # How many inputs do.


def _extent(linear: Linear, part: str, size: int, count: int, extents: Collection[int]) -> int:
    """The length of a block, if `count` of them cover `size`."""
    if count in (1, size):
        return size // count
    fitting = [extent for extent in extents if math.ceil(size / extent) == count]
    if len(fitting) != 1:
        problem = f"its {linear.name(part)} has {count} scales for {size} weights"
        raise invalid(f"{problem}, which its quantization_config does not explain")
    return fitting[0]


def _bits(linear: Linear, part: str, axis: int, count: int, schemes: Schemes) -> int:
    """The width of the `count` codes that are packed into words along that axis."""
    shape = linear.stored(part)[1]
    for bits in schemes.bits:
        if len(shape) == 2 and shape[axis] == math.ceil(count * bits / WORD_BITS):
            return bits
    raise invalid(
        f"its {linear.name(part)} has the shape {list(shape)}, which its config.json does not explain"
    )


def _unpacked_rows(linear: Linear, part: str, rows: int, columns: int, bits: int) -> str:
    """Codes of [rows, columns], where a word holds successive rows of one column."""
    each = WORD_BITS // bits
    words = math.ceil(rows / each)
    packed = linear.link(part, (words, columns), WORDS, (words, columns, each), UNSIGNED[bits])
    codes = linear.rearrange(packed, (0, 2, 1), (words * each, columns))
    return linear.graph.slice(codes, 0, rows, axis=-2) if rows % each else codes


def _unpacked_columns(linear: Linear, part: str, rows: int, columns: int, bits: int) -> str:
    """The same, where a word holds successive columns of one row."""
    each = WORD_BITS // bits
    words = math.ceil(columns / each)
    codes = linear.link(part, (rows, words), WORDS, (rows, words * each), UNSIGNED[bits])
    return linear.graph.slice(codes, 0, columns) if columns % each else codes


def _offset(linear: Linear, codes: str, offset: int, bits: int) -> str:
    """Adds modulo 2^bits."""
    graph = linear.graph
    total = graph.op("Add", graph.op("Cast", codes, to=TensorProto.INT16), np.array(offset, np.int16))
    return graph.op("Cast", graph.op("BitwiseAnd", total, np.array(2**bits - 1, np.int16)), to=UNSIGNED[bits])


def _group_order(linear: Linear, part: str, group: int) -> Array | None:
    """Activation order scatters each group over the inputs. This order makes the groups contiguous again."""
    if part not in linear:
        return None
    groups, usual = linear.read(part, (linear.inputs,), ["I32", "I64"]), np.arange(linear.inputs) // group
    if (groups == usual).all() or (groups == -1).all():
        return None
    if (np.sort(groups) != usual).any():
        raise invalid(f"its {linear.name(part)} does not make groups of {group}")
    return np.argsort(groups, kind="stable")


def _rows_in_order(linear: Linear, codes: str, order: Array) -> str:
    """Of codes that are [inputs, outputs]."""
    first_rows = linear.inputs * np.arange(linear.experts or 1).reshape(*linear.stack, 1)
    return linear.graph.op("Gather", linear.graph.reshape(codes, -1, linear.outputs), order + first_rows)


def _dequantize(
    linear: Linear, codes: str, scale: str, zero: Operand, block: Shape, **more: str | None
) -> str:
    return linear.graph.op("Dequantize", codes, scale, zero, domain=TILEFUSE, block=block, **more)


def _scales_by_input(linear: Linear, schemes: Schemes) -> tuple[str, int, int]:
    """GPTQ's and AWQ's scales, how many groups they are for, and the length of one."""
    count = (*linear.stored("scales")[1], 1)[0]
    group = _extent(linear, "scales", linear.inputs, count, schemes.groups)
    return linear.link("scales", (count, linear.outputs)), count, group


def gptq(linear: Linear, schemes: Schemes, zero_offset: int) -> Matrix:
    """The first version of the format stores each zero point less 1."""
    bits = _bits(linear, "qweight", 0, linear.inputs, schemes)
    scales, count, group = _scales_by_input(linear, schemes)
    codes = _unpacked_rows(linear, "qweight", linear.inputs, linear.outputs, bits)
    zeros = _unpacked_columns(linear, "qzeros", count, linear.outputs, bits)
    if zero_offset:
        zeros = _offset(linear, zeros, zero_offset, bits)
    if (order := _group_order(linear, "g_idx", group)) is not None:
        codes = _rows_in_order(linear, codes, order)
    return Matrix(_dequantize(linear, codes, scales, zeros, (group, 1)), False, order)


def awq(linear: Linear, schemes: Schemes) -> Matrix:
    def unpacked(part: str, rows: int) -> str:
        """A word holds eight columns: first the even ones, then the odd ones."""
        words = linear.outputs // 8
        packed = linear.link(part, (rows, words), WORDS, (rows, words, 2, 4), TensorProto.UINT4)
        return linear.rearrange(packed, (0, 1, 3, 2), (rows, linear.outputs))

    scales, count, group = _scales_by_input(linear, schemes)
    codes, zeros = unpacked("qweight", linear.inputs), unpacked("qzeros", count)
    return Matrix(_dequantize(linear, codes, scales, zeros, (group, 1)), False)


def mxfp4_blocks(linear: Linear) -> Matrix:
    """gpt-oss's own layout."""
    grid = linear.outputs, linear.inputs // MX_BLOCK
    shape = linear.outputs, linear.inputs
    if linear.inputs % MX_BLOCK:
        raise invalid(f"the {linear.inputs} inputs of {linear.name('blocks')} are not blocks of {MX_BLOCK}")
    codes = linear.link("blocks", (*grid, MX_BLOCK // 2), ["U8"], shape, TensorProto.FLOAT4E2M1)
    scales = linear.link("scales", grid, EXPONENTS)
    return Matrix(_dequantize(linear, codes, scales, "", (1, MX_BLOCK), scale_format="e8m0"))


def _codes_by_output(linear: Linear, schemes: Schemes, grid: Shape) -> tuple[str, Operand]:
    """The codes, and zero points with the shape `grid`."""
    shape, part = (linear.outputs, linear.inputs), "weight_zero_point"
    if "weight_shape" in linear and (linear.read("weight_shape", (2,), ["I32", "I64"]) != shape).any():
        raise invalid(f"its {linear.name('weight_shape')} is not {list(shape)}, as its config.json calls for")

    def signed_zeros() -> str:
        return linear.link(part, _shape_of(linear, part, grid), ["I8"], grid) if part in linear else ""

    is_packed = "weight_packed" in linear
    dtype = linear.stored("weight_packed" if is_packed else "weight")[0]
    if dtype == "I8":
        return linear.link("weight", shape, ["I8"]), signed_zeros()
    if is_packed and dtype in WORDS:
        # Signed codes and zero points are both stored with half their range added.
        bits = _bits(linear, "weight_packed", 1, linear.inputs, schemes)
        codes, middle = _unpacked_columns(linear, "weight_packed", *shape, bits), 2 ** (bits - 1)
        if part not in linear:
            return codes, linear.graph.op("Cast", np.array(middle), to=UNSIGNED[bits])
        if linear.stored(part)[0] in WORDS:
            return codes, _unpacked_rows(linear, part, grid[0], grid[1], bits)
        return codes, _offset(linear, signed_zeros(), middle, bits)
    if part in linear and linear.read(part, _shape_of(linear, part, grid), [*FLOAT8, *FLOATS, "U8"]).any():
        raise unsupported(f"its {linear.name(part)} is not zero, though the codes are floats")
    if is_packed:
        stored = linear.outputs, linear.inputs // 2
        return linear.link("weight_packed", stored, ["U8"], shape, TensorProto.FLOAT4E2M1), ""
    return linear.link("weight", shape, FLOAT8), ""


def _shape_of(linear: Linear, part: str, grid: Shape) -> Shape:
    """The shape of a part with an entry for each block. It may lack axes of size 1."""
    stored = linear.stored(part)[1]
    return stored if len(stored) < 2 and (*stored, 1, 1)[:2] == grid else grid


def scaled_codes(linear: Linear, schemes: Schemes, part: str) -> Matrix:
    """FP8 and compressed-tensors: codes of [outputs, inputs], where `part` has a scale for each block."""
    dtype, stored = linear.stored(part)
    grid = (*stored, 1, 1)[:2]
    block = (
        _extent(linear, part, linear.outputs, grid[0], schemes.row_blocks),
        _extent(linear, part, linear.inputs, grid[1], schemes.groups),
    )
    scales = linear.link(part, _shape_of(linear, part, grid), [*FLOATS, *FLOAT8, *EXPONENTS], grid)
    factors = None
    if "weight_global_scale" in linear:
        divisor = linear.read("weight_global_scale", _shape_of(linear, "weight_global_scale", (1, 1)))
        factors = (1 / divisor.astype(np.float32)).reshape(*linear.stack, 1, 1)
        # A matmul takes one second scale for all its weights, and so not one for each expert.
        if not linear.experts:
            scales, factors = linear.graph.op("Dequantize", scales, factors, domain=TILEFUSE), None
    codes, zeros = _codes_by_output(linear, schemes, grid)
    if (order := _group_order(linear, "weight_g_idx", block[1])) is not None:
        codes = linear.rearrange(_rows_in_order(linear, linear.rearrange(codes, (1, 0)), order), (1, 0))
    scale_format = "e8m0" if dtype in EXPONENTS else None
    value = _dequantize(linear, codes, scales, zeros, block, scale_format=scale_format)
    return Matrix(value, True, order, factors)
