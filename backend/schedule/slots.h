#pragma once

#include <cstdint>
#include <unordered_map>

#include "backend/schedule/inlining.h"

namespace tilefuse::schedule {

// Gives each intermediate buffer a slot of the arena, numbered in order of first use. Buffers share a
// slot only if their lifetimes are disjoint; a step's result never shares with one of its operands.
std::unordered_map<const ir::Value*, uint32_t> assign_slots(const Placement& placement,
                                                            const Offload& offload, const NodeSet& inlinable);

}  // namespace tilefuse::schedule
