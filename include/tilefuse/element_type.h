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
};

/// NumPy's name for the type, such as "float32".
std::string_view name_of(ElementType type);

/// The bits that one element takes in memory. A bool takes 8.
int bits_of(ElementType type);

bool is_float(ElementType type);

/// Whether the type is a signed or unsigned integer, which bool is not.
bool is_integer(ElementType type);

}  // namespace tilefuse
