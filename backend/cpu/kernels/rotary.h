#pragma once

#include <cstdint>

namespace tilefuse::cpu {

// ir::Rotary on one row, in place.
void apply_rotary(float* x, const float* cos, const float* sin, int64_t angles, bool is_interleaved);

}  // namespace tilefuse::cpu
