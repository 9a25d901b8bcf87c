#pragma once

#include <cstdint>

namespace tilefuse::test {

// The sanitizers bring their own operator new.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kCountsAllocations = false;
#else
inline constexpr bool kCountsAllocations = true;
#endif

// The calls of operator new so far, on all threads.
int64_t allocations();

}  // namespace tilefuse::test
