#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <optional>
#include <stdexcept>

#include "ir/scalar.h"

namespace tilefuse::passes {

// Ends a proof. The message is a counterexample, or says what could not be followed.
struct Unproved : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A constant plus a whole multiple of each of a few numbered variables. Overflow throws Unproved.
class Affine {
 public:
  static constexpr size_t kMaxVariables = 16;

  Affine(ir::Integer constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  static Affine variable(size_t number);

  std::optional<ir::Integer> constant() const { return depth_ ? std::nullopt : std::optional(constant_); }
  ir::Integer constant_term() const { return constant_; }
  int64_t coefficient(size_t variable) const { return coefficients_[variable]; }
  // One more than the highest variable in it.
  size_t depth() const { return depth_; }

  Affine substituted(size_t variable, const Affine& value) const;

  friend Affine operator+(Affine a, const Affine& b) { return a.add(b, 1); }
  friend Affine operator-(Affine a, const Affine& b) { return a.add(b, -1); }
  friend Affine operator-(const Affine& a) { return a * -1; }
  friend Affine operator*(const Affine& a, ir::Integer factor) { return Affine().add(a, factor); }
  friend std::strong_ordering operator<=>(const Affine&, const Affine&) = default;

 private:
  Affine& add(const Affine& other, ir::Integer times);

  ir::Integer constant_;
  size_t depth_ = 0;
  std::array<int64_t, kMaxVariables> coefficients_{};
};

}  // namespace tilefuse::passes
