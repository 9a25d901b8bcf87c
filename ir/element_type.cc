#include "ir/element_type.h"

#include <array>
#include <utility>

#include "support/error.h"

namespace tilefuse {
namespace {

enum class Family { kBool, kUnsigned, kSigned, kFloat };

struct Facts {
  std::string_view name;  // Empty for a type that tilefuse lacks.
  int bits = 0;
  Family family = Family::kBool;
};

// Indexed by the type's number.
constexpr auto kFacts = [] {
  using enum ElementType;
  std::array<Facts, 256> table;
  const auto define = [&](ElementType type, Facts facts) { table.at(static_cast<size_t>(type)) = facts; };
  define(kBool, {"bool", 8, Family::kBool});
  define(kInt2, {"int2", 2, Family::kSigned});
  define(kInt3, {"int3", 8, Family::kSigned});
  define(kInt4, {"int4", 4, Family::kSigned});
  define(kInt5, {"int5", 8, Family::kSigned});
  define(kInt6, {"int6", 8, Family::kSigned});
  define(kInt8, {"int8", 8, Family::kSigned});
  define(kInt16, {"int16", 16, Family::kSigned});
  define(kInt32, {"int32", 32, Family::kSigned});
  define(kInt64, {"int64", 64, Family::kSigned});
  define(kUint2, {"uint2", 2, Family::kUnsigned});
  define(kUint4, {"uint4", 4, Family::kUnsigned});
  define(kUint8, {"uint8", 8, Family::kUnsigned});
  define(kUint16, {"uint16", 16, Family::kUnsigned});
  define(kUint32, {"uint32", 32, Family::kUnsigned});
  define(kUint64, {"uint64", 64, Family::kUnsigned});
  define(kFloat4E2m1, {"float4_e2m1fn", 4, Family::kFloat});
  define(kFloat8E4m3fn, {"float8_e4m3fn", 8, Family::kFloat});
  define(kFloat8E4m3fnuz, {"float8_e4m3fnuz", 8, Family::kFloat});
  define(kFloat8E5m2, {"float8_e5m2", 8, Family::kFloat});
  define(kFloat8E5m2fnuz, {"float8_e5m2fnuz", 8, Family::kFloat});
  define(kFloat8E8m0, {"float8_e8m0fnu", 8, Family::kFloat});
  define(kHifloat8, {"hifloat8", 8, Family::kFloat});
  define(kFloat16, {"float16", 16, Family::kFloat});
  define(kBfloat16, {"bfloat16", 16, Family::kFloat});
  define(kFloat32, {"float32", 32, Family::kFloat});
  define(kFloat64, {"float64", 64, Family::kFloat});
  return table;
}();

bool is_defined(int64_t number) {
  return number >= 0 && number < std::ssize(kFacts) && !kFacts[number].name.empty();
}

const Facts& facts_of(ElementType type) {
  const auto number = static_cast<int>(type);
  if (!is_defined(number)) fail(ErrorKind::kInvalidArgument, "{} is no element type", number);
  return kFacts[number];
}

}  // namespace

std::string_view name_of(ElementType type) { return facts_of(type).name; }
int bits_of(ElementType type) { return facts_of(type).bits; }
bool is_float(ElementType type) { return facts_of(type).family == Family::kFloat; }
bool is_integer(ElementType type) {
  return facts_of(type).family == Family::kUnsigned || ir::is_signed_integer(type);
}
int ir::value_bits_of(ElementType type) {
  using enum ElementType;
  return type == kInt3 ? 3 : type == kInt5 ? 5 : type == kInt6 ? 6 : bits_of(type);
}
bool ir::is_signed_integer(ElementType type) { return facts_of(type).family == Family::kSigned; }

std::optional<ElementType> ir::element_type_named(std::string_view name) {
  for (int number = 0; number < std::ssize(kFacts); ++number) {
    if (is_defined(number) && kFacts[number].name == name) return static_cast<ElementType>(number);
  }
  return std::nullopt;
}

std::optional<ElementType> ir::element_type_numbered(int64_t onnx_number) {
  const bool is_onnx_type = is_defined(onnx_number) && onnx_number < std::to_underlying(ElementType::kInt3);
  return is_onnx_type ? std::optional(static_cast<ElementType>(onnx_number)) : std::nullopt;
}

}  // namespace tilefuse
