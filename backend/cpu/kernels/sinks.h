#pragma once

#include <algorithm>
#include <cmath>

namespace tilefuse::cpu {

// In place of 1 / total, for a softmax whose weights are relative to `largest`, and which has a sink.
inline float reciprocal_with_sink(float total, float largest, float sink) {
  const float highest = std::max(largest, sink);
  const float decay = std::exp(largest - highest);
  return decay / (total * decay + std::exp(sink - highest));
}

}  // namespace tilefuse::cpu
