#pragma once

#include <unordered_set>

#include "backend/schedule/offload.h"
#include "backend/schedule/placement.h"

namespace tilefuse::schedule {

using NodeSet = std::unordered_set<const ir::Node*>;

// The nodes whose result the next step may compute as it reads it: see Tuning::is_inlinable.
NodeSet choose_inlinable(const Placement& placement, const Offload& offload, const runtime::Device& device);

}  // namespace tilefuse::schedule
