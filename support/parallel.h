#pragma once

#include <oneapi/tbb/parallel_for.h>

#include <cstdint>

#include "support/forks.h"

namespace tilefuse {

// For the compiler's own loops. Kernels go through their queue instead.
void parallel_for(int64_t count, const auto& body) {
  if (engage_tbb()) return tbb::parallel_for(int64_t{0}, count, body);
  for (int64_t index = 0; index < count; ++index) body(index);
}

}  // namespace tilefuse
