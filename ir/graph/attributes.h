#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "ir/program.h"
#include "ir/type.h"

namespace tilefuse::ir {

struct Attribute;
using Attributes = std::vector<Attribute>;
using Reals = std::vector<double>;

// An op's fields in a form that generic code can print, compare and save. Enumerations go by name,
// so that their numbering is free to change.
struct Attribute {
  using Value =
      std::variant<int64_t, double, std::string, Axes, Size, Shape, Program, Types, Reals, Attributes>;

  std::string name;
  Value value;
};

// Equal only where the values are interchangeable: floats compare by their bits.
bool same_attributes(const Attributes& a, const Attributes& b);
// Equal for attributes that are the same.
uint64_t hash_of(const Attributes& attributes);
// One more than the highest symbol in their sizes and shapes.
size_t symbol_count(const Attributes& attributes);
// axis=1, shape=[2, n]
std::string format_attributes(const Attributes& attributes);

[[noreturn]] void refuse_attribute(std::string_view name);

// Each enumeration that an op holds has a format_as() and a parse().
void parse(std::string_view name, ElementType& type);
void parse(std::string_view name, Function& function);

// For an op's `fields`: one that is neither saved nor printed while it has its default.
template <class Field>
void visit_optional(const auto& visit, std::string_view name, Field& field,
                    const std::remove_const_t<Field>& usual = {}) {
  if (!std::is_const_v<Field> || field != usual) visit(name, field);
}

template <class Field>
Attribute::Value to_attribute(const Field& field) {
  if constexpr (std::is_enum_v<Field>) {
    return std::string(format_as(field));
  } else if constexpr (std::is_same_v<Field, bool>) {
    return int64_t{field};
  } else {
    return field;
  }
}

template <class Field>
void from_attribute(const Attribute& attribute, Field& field) {
  using Stored = std::conditional_t<std::is_enum_v<Field>, std::string,
                                    std::conditional_t<std::is_same_v<Field, bool>, int64_t, Field>>;
  const auto* stored = std::get_if<Stored>(&attribute.value);
  if (!stored) refuse_attribute(attribute.name);
  if constexpr (std::is_enum_v<Field>) {
    parse(*stored, field);
  } else {
    field = static_cast<Field>(*stored);
  }
}

}  // namespace tilefuse::ir
