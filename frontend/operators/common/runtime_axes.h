// For operators whose `axes` input may be known only during a run. A tensor's rank is always known, so each
// of its axes gets a formula that says what happens to it. For constant axes these formulas are constants.
#pragma once

#include "frontend/node_view.h"

namespace tilefuse::frontend {

bool are_constant(std::span<const ir::Size> sizes);

// NodeView::named, for sizes that cannot be negative.
ir::Shape named_extents(NodeView& node, ir::Shape shape);

// For each axis of a tensor, the entry of `values` if `axes` lists it, and else its entry of `others`.
ir::Shape by_axis(NodeView& node, const ir::Shape& axes, const ir::Shape& values, const ir::Shape& others);
// For each axis, 1 if it is listed, and else 0.
ir::Shape axis_flags(NodeView& node, const ir::Shape& axes, size_t rank);

// The shape without its `count` flagged axes.
ir::Shape without_flagged(NodeView& node, const ir::Shape& shape, const ir::Shape& flags, size_t count);
// The shape with a size of 1 put in for each flagged axis.
ir::Shape with_flagged(NodeView& node, const ir::Shape& shape, const ir::Shape& flags);

// `a` where the flag is 1, and `b` where it is 0.
inline ir::Size choose(const ir::Size& flag, const ir::Size& a, const ir::Size& b) {
  return flag * a + (1 - flag) * b;
}

}  // namespace tilefuse::frontend
