#pragma once

#include <algorithm>
#include <cstring>

#include "tests/guarded_memory.h"

namespace tilefuse::cuda::emulator {

// Guarded memory that reads as NaN.
inline std::shared_ptr<std::byte> allocate_poisoned(int64_t bytes, int64_t alignment) {
  std::shared_ptr<std::byte> memory = test::allocate_guarded(bytes, alignment);
  std::memset(memory.get(), 0xFF, std::min<int64_t>(bytes, 4 << 20));
  return memory;
}

}  // namespace tilefuse::cuda::emulator
