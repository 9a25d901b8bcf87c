#include "passes/paging/affine.h"

#include <algorithm>

namespace tilefuse::passes {
namespace {

template <class T>
void add_product(T& total, ir::Integer a, ir::Integer b) {
  if (__builtin_mul_overflow(a, b, &a) || __builtin_add_overflow(total, a, &total))
    throw Unproved("its integers overflow");
}

}  // namespace

Affine Affine::variable(size_t number) {
  if (number >= kMaxVariables) throw Unproved("it ranges over too many axes at once");
  Affine result;
  result.coefficients_[number] = 1;
  result.depth_ = number + 1;
  return result;
}

Affine Affine::substituted(size_t variable, const Affine& value) const {
  Affine result = *this;
  result.coefficients_[variable] = 0;
  return result.add(value, coefficients_[variable]);
}

Affine& Affine::add(const Affine& other, ir::Integer times) {
  add_product(constant_, other.constant_, times);
  for (size_t variable = 0; variable < other.depth_; ++variable)
    add_product(coefficients_[variable], other.coefficients_[variable], times);
  depth_ = std::max(depth_, other.depth_);
  while (depth_ > 0 && coefficients_[depth_ - 1] == 0) --depth_;
  return *this;
}

}  // namespace tilefuse::passes
