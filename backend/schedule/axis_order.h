#pragma once

#include "backend/schedule/placement.h"

namespace tilefuse::schedule {

// The order of a result's axes in memory, from the outermost. Its node's inputs have their places already.
ir::Axes choose_axis_order(const ir::Value& result, const Placement& placement);

}  // namespace tilefuse::schedule
