#include "ir/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace tilefuse::ir {

// Its loops are written so that they can be vectorized, since every new key and value of a cache comes here.
float round_to_int8(std::span<float> values) {
  float* data = values.data();
  const size_t count = values.size();
  int32_t largest_bits = 0;  // Those of NaN exceed any other's.
#pragma omp simd reduction(max : largest_bits)
  for (size_t i = 0; i < count; ++i)
    largest_bits = std::max(largest_bits, std::bit_cast<int32_t>(data[i]) & INT32_MAX);
  const auto largest = std::bit_cast<float>(largest_bits);
  if (largest == 0) return 0;
  if (!std::isfinite(largest)) {
    std::ranges::fill(values, 0);
    return NAN;
  }
  const float lift = largest < 0x1p-64F ? 0x1p64F : 1;  // A tiny number's reciprocal would overflow.
  const float factor = 127 / (largest * lift);
  constexpr float kWithoutFraction = 0x1.8p23F;  // A sum with this is rounded to an integer.
#pragma omp simd
  for (size_t i = 0; i < count; ++i)
    data[i] = (data[i] * lift * factor + kWithoutFraction) - kWithoutFraction;
  return largest / 127;
}

}  // namespace tilefuse::ir
