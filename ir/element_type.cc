#include "ir/element_type.h"

#include <array>

#include "support/error.h"

namespace tilefuse {
namespace {

enum class Family { kBool, kInteger, kFloat };

struct Facts {
  std::string_view name;  // Empty for a type that tilefuse lacks.
  int bits = 0;
  Family family = Family::kBool;
};

// Indexed by ONNX's number.
constexpr auto kFacts = [] {
  using enum ElementType;
  std::array<Facts, 17> table;
  const auto define = [&](ElementType type, Facts facts) { table.at(static_cast<size_t>(type)) = facts; };
  define(kBool, {"bool", 8, Family::kBool});
  define(kInt8, {"int8", 8, Family::kInteger});
  define(kInt16, {"int16", 16, Family::kInteger});
  define(kInt32, {"int32", 32, Family::kInteger});
  define(kInt64, {"int64", 64, Family::kInteger});
  define(kUint8, {"uint8", 8, Family::kInteger});
  define(kUint16, {"uint16", 16, Family::kInteger});
  define(kUint32, {"uint32", 32, Family::kInteger});
  define(kUint64, {"uint64", 64, Family::kInteger});
  define(kFloat16, {"float16", 16, Family::kFloat});
  define(kBfloat16, {"bfloat16", 16, Family::kFloat});
  define(kFloat32, {"float32", 32, Family::kFloat});
  define(kFloat64, {"float64", 64, Family::kFloat});
  return table;
}();

const Facts& facts_of(ElementType type) {
  const auto number = static_cast<int>(type);
  if (!ir::element_type_numbered(number)) fail(ErrorKind::kInvalidArgument, "{} is no element type", number);
  return kFacts[number];
}

}  // namespace

std::string_view name_of(ElementType type) { return facts_of(type).name; }
int bits_of(ElementType type) { return facts_of(type).bits; }
bool is_float(ElementType type) { return facts_of(type).family == Family::kFloat; }
bool is_integer(ElementType type) { return facts_of(type).family == Family::kInteger; }

std::optional<ElementType> ir::element_type_named(std::string_view name) {
  for (int number = 0; number < std::ssize(kFacts); ++number) {
    if (kFacts[number].name == name) return element_type_numbered(number);
  }
  return std::nullopt;
}

std::optional<ElementType> ir::element_type_numbered(int64_t onnx_number) {
  if (onnx_number < 0 || onnx_number >= std::ssize(kFacts) || kFacts[onnx_number].name.empty()) {
    return std::nullopt;
  }
  return static_cast<ElementType>(onnx_number);
}

}  // namespace tilefuse
