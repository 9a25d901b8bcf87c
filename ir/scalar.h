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

  static Scalar load(ElementType type, const std::byte* address);
  // Converts as ONNX's Cast does: floats round to nearest even or towards zero, and integers wrap.
  void store(ElementType type, std::byte* address) const;
  Scalar cast(ElementType type) const;

  bool is_real() const { return std::holds_alternative<double>(value_); }
  double as_real() const;
  Integer as_integer() const;

 private:
  explicit Scalar(std::variant<double, Integer> value) : value_(value) {}

  std::variant<double, Integer> value_;
};

}  // namespace tilefuse::ir
