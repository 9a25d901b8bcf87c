#pragma once

#include <string_view>

namespace tilefuse {

/// The type of a tensor's elements, numbered as in ONNX. Later releases may add types.
enum class ElementType {
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
  kBfloat16 = 16,
  kFloat8E4m3fn = 17,
  kFloat8E4m3fnuz = 18,
  kFloat8E5m2 = 19,
  kFloat8E5m2fnuz = 20,
  kUint4 = 21,
  kInt4 = 22,
  kFloat4E2m1 = 23,
  kFloat8E8m0 = 24,
  kUint2 = 25,
  kInt2 = 26,
  // ONNX lacks these, so no input or output of a model has them.
  kInt3 = 252,
  kInt5 = 253,
  kInt6 = 254,
  kHifloat8 = 255,
};

/// NumPy's or ml_dtypes' name for the type, such as "float32" or "float8_e4m3fn".
std::string_view name_of(ElementType type);

/// The bits that one element takes in memory. A bool takes 8, as do int3, int5 and int6 outside a
/// plan's packed weights. Types of fewer bits are packed as in ONNX: in row-major order, from the low bits of
/// each byte up.
int bits_of(ElementType type);

bool is_float(ElementType type);

/// Whether the type is a signed or unsigned integer, which bool is not.
bool is_integer(ElementType type);

}  // namespace tilefuse
