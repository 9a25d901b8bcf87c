#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "ir/element_type.h"

namespace tilefuse::ir {

// Holds every value of every integer type, so one definition serves signed and unsigned alike.
using Integer = __int128;

// One element, as the plain `evaluate` sees it: a double for floats, an Integer for the rest.
class Scalar {
 public:
  Scalar() = default;
  static Scalar real(double value) { return Scalar(value); }
  static Scalar integer(Integer value) { return Scalar(value); }

  // An element of fewer than 8 bits starts at `bit` of its byte.
  static Scalar load(ElementType type, const std::byte* address, int bit = 0);
  // Converts as ONNX's Cast does without `saturate`: floats round to nearest even or towards zero, and
  // integers wrap.
  void store(ElementType type, std::byte* address, int bit = 0) const;
  Scalar cast(ElementType type) const;

  bool is_real() const { return std::holds_alternative<double>(value_); }
  double as_real() const;
  Integer as_integer() const;

 private:
  explicit Scalar(std::variant<double, Integer> value) : value_(value) {}

  std::variant<double, Integer> value_;
};

// The ends of a type's finite range.
Scalar lowest_of(ElementType type);
Scalar largest_of(ElementType type);

// The raw bits of an element of at most 8.
inline uint8_t read_code(const std::byte* address, int bit, int bits) {
  return (std::to_integer<unsigned>(*address) >> bit) & ((1U << bits) - 1);
}
inline void write_code(std::byte* address, int bit, int bits, unsigned code) {
  const unsigned mask = ((1U << bits) - 1) << bit;
  *address = static_cast<std::byte>((std::to_integer<unsigned>(*address) & ~mask) | (code << bit & mask));
}

}  // namespace tilefuse::ir
