#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tilefuse/element_type.h"

namespace tilefuse {

inline std::string_view format_as(ElementType type) { return name_of(type); }

namespace ir {

// Whether several elements share a byte. Two threads must not write to one tensor of such a type.
inline bool is_sub_byte(ElementType type) { return bits_of(type) < 8; }
// The bytes that `count` consecutive elements take.
inline int64_t bytes_of(ElementType type, int64_t count = 1) { return (count * bits_of(type) + 7) / 8; }
// Of an element's bits, those that it needs. Only a packed layout drops the others.
int value_bits_of(ElementType type);
bool is_signed_integer(ElementType type);

// The float types that vector kernels compute with, in float32 lanes.
constexpr bool is_float32_or_half(ElementType type) {
  return type == ElementType::kFloat32 || type == ElementType::kFloat16 || type == ElementType::kBfloat16;
}

// Whether every value is a small integer, or half of one, so that products can be summed in integers.
constexpr bool has_integer_products(ElementType codes) {
  using enum ElementType;
  return codes == kInt8 || codes == kUint8 || codes == kInt4 || codes == kUint4 || codes == kInt2 ||
         codes == kUint2 || codes == kInt3 || codes == kInt5 || codes == kInt6 || codes == kFloat4E2m1;
}

std::optional<ElementType> element_type_named(std::string_view name);
std::optional<ElementType> element_type_numbered(int64_t onnx_number);

}  // namespace ir
}  // namespace tilefuse
