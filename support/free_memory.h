#pragma once

#include <cstdint>

namespace tilefuse {

// What this process could still take without swapping, within the limit of its container.
int64_t free_memory_bytes();

}  // namespace tilefuse
