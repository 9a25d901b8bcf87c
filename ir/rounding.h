#pragma once

#include <span>

namespace tilefuse::ir {

// Replaces each value by round(value * (127 / largest)), and gives their scale, largest / 127. If any is NaN
// or infinite, they all become 0 and the scale is NaN.
float round_to_int8(std::span<float> values);

}  // namespace tilefuse::ir
