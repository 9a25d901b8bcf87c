#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tilefuse/element_type.h"

namespace tilefuse {

inline std::string_view format_as(ElementType type) { return name_of(type); }

namespace ir {

inline int64_t bytes_of(ElementType type) { return bits_of(type) / 8; }

// The float types that vector kernels compute with, in float32 lanes.
constexpr bool is_float32_or_half(ElementType type) {
  return type == ElementType::kFloat32 || type == ElementType::kFloat16 || type == ElementType::kBfloat16;
}

std::optional<ElementType> element_type_named(std::string_view name);
std::optional<ElementType> element_type_numbered(int64_t onnx_number);

}  // namespace ir
}  // namespace tilefuse
