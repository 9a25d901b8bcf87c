// Arithmetic on sizes that reasons harder than the normal form does, for the formulas that a model computes.
//
// It stands apart because a plan's loader derives sizes again with the operations of size.h, and must arrive
// at the very formulas that the plan was made with. So those never change, while these may learn more at any
// time.
#pragma once

#include "ir/sizes/size.h"

namespace tilefuse::ir {

// As always_at_most, but it knows how a quotient, a min and a max relate to their operands. So it finds that
// n - 7 * floordiv(n, 7) is from 0 to 6.
bool provably_at_most(const Size& a, const Size& b);

Size simplified_min(const Size& a, const Size& b);
Size simplified_max(const Size& a, const Size& b);
Size simplified_floor_div(const Size& dividend, const Size& divisor);
inline Size simplified_is_less(const Size& a, const Size& b) {
  return simplified_min(simplified_max(b - a, 0), 1);
}

}  // namespace tilefuse::ir
