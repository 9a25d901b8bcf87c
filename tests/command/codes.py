"""Random quantized tensors, and what they stand for by NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np

from tests.command.model import assert_within

FLOAT_CODES = ["float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
INTEGER_CODES = ["int2", "uint2", "int4", "uint4", "int8", "uint8"]


def normal(random, shape, dtype="float32"):
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def codes(random, shape, dtype):
    if "float" in dtype:
        return np.asarray(2 * random.standard_normal(shape)).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(random.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(random, shape, dtype="float32"):
    if dtype == "float8_e8m0fnu":
        return np.asarray(random.integers(122, 128, shape), np.uint8).view(dtype)
    return np.asarray(random.uniform(0.02, 0.2, shape)).astype(dtype)


def blocks_of(shape, block):
    """The shape of the scales. `block` has an extent for each axis, where 0 is the whole axis."""
    return [-(-size // extent) if extent else 1 for size, extent in zip(shape, block)]


def spread(parameter, shape, block):
    """A scale or zero point for each element of `shape`, in float32."""
    parameter = np.broadcast_to(np.asarray(parameter).astype(np.float32), blocks_of(shape, block))
    return parameter[np.ix_(*(np.arange(size) // (extent or size) for size, extent in zip(shape, block)))]


def dequantize(x, scale, block, zero_point=0):
    return (x.astype(np.float32) - spread(zero_point, x.shape, block)) * spread(scale, x.shape, block)


def pack(values, bits):
    """Packs the last axis into bytes, low bits first, with zeros to fill the last."""
    planes = np.unpackbits(values.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(planes.reshape(*values.shape[:-1], -1), axis=-1, bitorder="little")


def n_bits_weight(random, depth, columns, bits, block, zero_points=None, dtype="float32"):
    """MatMulNBits' inputs w, s and perhaps z, and their [depth, columns] matrix.

    `zero_points` is None, "packed" or "float".
    """
    blocks = -(-depth // block)
    w = random.integers(0, 2**bits, (columns, blocks * block))
    z = random.integers(0, 2**bits, (columns, blocks)) if zero_points else 2 ** (bits - 1)
    tensors = {"w": pack(w, bits).reshape(columns, blocks, -1), "s": scales(random, (columns, blocks), dtype)}
    if zero_points == "packed":
        tensors["z"] = pack(z, bits)
    elif zero_points == "float":
        z = tensors["z"] = (z + 0.25).astype(dtype)
    return tensors, dequantize(w[:, :depth], tensors["s"], (1, block), z).astype(dtype).T


def block_quantized_table(random, shape, dtype, bits, axis, has_zero_point, scale_type="float32"):
    """GatherBlockQuantized's inputs w, s and perhaps z, with blocks of 16, and their table."""
    block = [16 if position == axis else 1 for position in range(len(shape))]
    is_packed = dtype == "uint8"
    w, z = (
        codes(random, one, f"uint{bits}" if is_packed else dtype) for one in (shape, blocks_of(shape, block))
    )
    tensors = {"w": pack(w, bits) if is_packed else w, "s": scales(random, z.shape, scale_type)}
    if has_zero_point:
        tensors["z"] = pack(z, bits) if is_packed else z
    else:
        z = 2 ** (bits - 1) if is_packed else 0
    return tensors, dequantize(w, tensors["s"], block, z).astype(scale_type)


def product(left, right):
    return left.astype(np.float64) @ right.astype(np.float64)


def relative_error(actual, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), strict=True)


def assert_close(actual, expected, dtype="float32"):
    """Allows for a sum in float32, or two roundings to half precision, at the largest element's size."""
    assert actual.dtype == dtype
    assert_within(actual, expected, 2e-6 if dtype == "float32" else float(ml_dtypes.finfo(dtype).eps))
