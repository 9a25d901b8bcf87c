#pragma once

#include <cstdint>

namespace tilefuse {

/// What some threads of this CPU can do in a second, all together.
struct MachineLimits {
  double float_multiply_adds;
  double integer_multiply_adds;  ///< Of 8 bits.
  double cache_bytes;            ///< Read from each thread's own L2 cache,
  double memory_bytes;           ///< and from a buffer that is larger than those.
  int64_t cache_size;            ///< Of all those caches, in bytes.
};

/// Times them, which takes about a fifth of a second. 0 threads means all. The larger buffer has about
/// `working_set` bytes, so that the L3 cache helps as much as it would help a model of that size.
MachineLimits measure_limits(int threads, int64_t working_set);

}  // namespace tilefuse
