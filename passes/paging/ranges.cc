#include "passes/paging/ranges.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tilefuse::passes {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Whether the function is monotonic in each operand while the other is fixed, so that its extremes are at
// corners.
bool is_monotonic(ir::Function function, const Range& second) {
  using enum ir::Function;
  if (function == kDiv) return second.low > 0 || second.high < 0;
  return std::ranges::contains(
      std::array{kCast, kAdd, kSub, kMul, kMin, kMax, kNeg, kExp, kTanh, kAtan, kErf, kSigmoid, kSoftplus},
      function);
}

}  // namespace

Range range_of(ir::Function function, ElementType type, const Range& x, const Range& y) {
  if (function == ir::Function::kSelect) return x.joined(y);
  if (!is_float(type) || !is_monotonic(function, y))
    return {ir::lowest_of(type).as_real(), ir::largest_of(type).as_real()};
  Range range{kInfinity, -kInfinity};
  for (const double a : {x.low, x.high}) {
    for (const double b : {y.low, y.high}) {
      const double corner = ir::apply(function, {ir::Scalar::real(a), ir::Scalar::real(b)}).as_real();
      if (std::isnan(corner)) return {-kInfinity, kInfinity};
      range = range.joined({corner, corner});
    }
  }
  return range;
}

}  // namespace tilefuse::passes
