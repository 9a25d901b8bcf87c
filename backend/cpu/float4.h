#pragma once

#include <cstdint>

namespace tilefuse::cpu {

// The vector that every CPU has, for kernels that are compiled only once.
inline constexpr int64_t kFloat4Lanes = 4;
using Float4 = float __attribute__((vector_size(kFloat4Lanes * sizeof(float))));

}  // namespace tilefuse::cpu
