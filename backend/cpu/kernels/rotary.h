#pragma once

#include <cstdint>

namespace tilefuse::cpu {

// ir::Rotary on one row, in place.
void turn_row(float* x, const float* cos, const float* sin, int64_t angles, bool is_interleaved);

}  // namespace tilefuse::cpu
