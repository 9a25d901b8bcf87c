// Interval arithmetic.
#pragma once

#include <algorithm>

#include "ir/function.h"

namespace tilefuse::passes {

struct Range {
  double low;
  double high;

  Range joined(const Range& other) const { return {std::min(low, other.low), std::max(high, other.high)}; }
};

// Of a function's result. Of a select, `x` and `y` are the branches; of any other, the first and the last
// operand.
Range range_of(ir::Function function, ElementType type, const Range& x, const Range& y);

}  // namespace tilefuse::passes
