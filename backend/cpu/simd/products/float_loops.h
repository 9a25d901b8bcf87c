// The inner loops of products in float32.
#pragma once

#include <cstdint>
#include <span>

#include "backend/cpu/simd/products/cached_chunk.h"
#include "backend/cpu/simd/products/packed.h"
#include "backend/cpu/simd/vector_loops.h"

namespace tilefuse::cpu {

// Terms are summed one by one in runs of this many, and the runs' sums are then added in order. One long
// sum would lose several times as much to rounding.
inline constexpr int64_t kSumLength = 128;

// c = a · b, or c += a · b. The bits of c depend neither on the instruction set's tile nor on how the
// caller divides the work, as long as it divides the depth at multiples of kSumLength.
struct Product {
  int64_t rows;
  int64_t panels;
  int64_t depth;
  const float* a;  // [rows][depth]
  int64_t a_stride;
  const float* b;  // [panels][depth][kPanel]
  int64_t b_stride;
  float* c;  // [rows][panels * kPanel]
  int64_t c_stride;
  bool accumulate;
  // Weights to fetch into the cache along the way: `next_bytes` of each panel.
  PackedCodes next{};
  int64_t next_bytes = 0;
  PostOps post_ops{};
  bool fetches_a = false;  // For the first reader of these rows, which may not find them in the cache.
};

struct FloatRows {
  const float* data;
  int64_t stride;
};

// Consecutive terms of a GatheredProduct: where they start in each row of a, and in each panel of b.
struct Segment {
  int64_t a_offset;
  int64_t b_offset;
  int64_t depth;
};

// c = a · b, or c += a · b, where the rows of a start anywhere and may overlap, as a convolution's windows
// do. Each element is one running sum over all the segments, so its bits do not depend on where they are cut.
struct GatheredProduct {
  static constexpr int64_t kMostPanels = 4;

  const float* a;
  std::span<const int64_t> rows;  // Offsets into a.
  std::span<const Segment> segments;
  int64_t panels;
  const float* b;  // [panels][depth][kPanel]
  int64_t b_stride;
  float* c;  // [rows][panels * kPanel]
  int64_t c_stride;
  bool accumulate;
  // Weights to fetch into the cache along the way: `next_floats` of each panel, which lie as those of b do.
  const float* next;
  int64_t next_floats;
  PostOps post_ops{};
  EpilogueRows upcoming{};
};

struct FloatLoops {
  int64_t tile_rows;  // Of the sums that stay in registers.

  void (*multiply)(const Product& product);
  // c[row, position] = a[row] · key, for the whole panels of those positions.
  void (*multiply_keys)(const CachedProduct<FloatRows>& product);
  // c[row] += a[row, position] * value, for those positions in order.
  void (*multiply_values)(const CachedProduct<FloatRows>& product);
  void (*multiply_gathered)(const GatheredProduct& product);
};

Variants<FloatLoops> float_variants();

// For CPUs with a dot product of bfloat16. It gives the bits of FloatLoops, but takes subnormal numbers as 0.
struct Bfloat16Loops {
  static constexpr int64_t kPerWord = 2;

  // Rounds a row, and writes each two consecutive values as one word, up to a whole panel of values.
  void (*pair_row)(const float* from, int64_t depth, float* to);
  // Here a has such words, and b is panels of bfloat16. The depth and the strides count words.
  void (*multiply)(const Product& product);
};

}  // namespace tilefuse::cpu
