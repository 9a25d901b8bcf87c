#pragma once

#include "backend/schedule/placement.h"

namespace tilefuse::schedule {

// The order of a result's axes in memory, from the outermost. Its node's inputs have their places already.
ir::Axes choose_axis_order(const ir::Value& result, const Placement& placement);
// The same for a copy that a view needs. It leaves the view's channels last if a convolution will read them.
ir::Axes choose_order_for_view(const ir::Node& view);

}  // namespace tilefuse::schedule
