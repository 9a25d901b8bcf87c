// The inner loops of attention over a cache of int8. Queries and weights are rounded to int16, which costs
// far less accuracy than the cache has lost already. Every instruction set gives the same exact sums.
#pragma once

#include <cstdint>

#include "backend/cpu/simd/products/cached_chunk.h"
#include "backend/cpu/simd/variants.h"

namespace tilefuse::cpu {

struct Int16Rows {
  int16_t* codes;
  int64_t stride;
  float* scales;  // One for each row. It is NaN if the row was not finite.
};

struct Int16Loops {
  // The rows must be whole panels.
  void (*round_rows)(const float* from, int64_t stride, int64_t rows, int64_t columns, const Int16Rows& to);
  // c[row, position] = a[row] · key * scales[position], for the whole panels of those positions.
  void (*multiply_keys)(const CachedProduct<Int16Rows>& product, const float* scales);
  // c[row] += a[row, position] * value, for whole panels too. So a must be 0 at their other positions.
  void (*multiply_values)(const CachedProduct<Int16Rows>& product);
};

Variants<Int16Loops> int16_variants();

}  // namespace tilefuse::cpu
