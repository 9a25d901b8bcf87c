#pragma once

#include <memory>

#include "backend/cpu/simd/primitives.h"
#include "runtime/device.h"

namespace tilefuse::cpu {

// The cores that this process may use.
int available_threads();

// A queue that runs each phase of a step as TBB tasks, in an arena of its own that the caller's thread joins.
std::unique_ptr<runtime::Queue> make_queue(const Primitives& simd, int threads);

}  // namespace tilefuse::cpu
