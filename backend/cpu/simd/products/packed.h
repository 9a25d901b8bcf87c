// What the inner loops of all products share: packed weights, their scales, and post-ops.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "tilefuse/element_type.h"

namespace tilefuse::cpu {

// Packed weights are read this many values of k at a time: the codes of 4 bits in a 32-bit lane.
inline constexpr int64_t kStep = 8;

// Integers and FP4 lie in quads: a word holds four consecutive k of one column, a byte each. Codes of fewer
// than 8 bits share those bytes with the next quads', from the low bits up, and go on in the next word.
// Signed codes have their top bit flipped, so that all are unsigned.
struct QuadFormat {
  int bits;
  uint32_t flip;
  int32_t offset;  // A code is worth (its unsigned number - offset) * unit.
  float unit = 1;

  static constexpr QuadFormat of(ElementType codes) {
    switch (codes) {
      using enum ElementType;
      case kInt8: return {8, 0x80, 0x80};
      case kUint8: return {8, 0, 0};
      case kInt6: return {6, 32, 32};
      case kInt5: return {5, 16, 16};
      case kInt4: return {4, 8, 8};
      case kInt3: return {3, 4, 4};
      case kInt2: return {4, 2, 2};
      case kFloat4E2m1: return {4, 0, 12, 0.5};  // Its unsigned number comes from a table.
      default: return {4, 0, 0};
    }
  }
  // Whether 32 products can be summed in two lanes of 16 bits.
  constexpr bool fits_nibbles() const { return bits <= 4; }
  // Whole words hold this many k, so a panel can be entered only at its multiples.
  constexpr int64_t run() const { return bits % 4 == 0 ? kStep : 4 * kStep; }
  // Of one column.
  constexpr int64_t words(int64_t depth) const { return (depth + run() - 1) / run() * (run() * bits / 32); }
};

// Panels of a weight, from some k on: of quads if its codes have integer products, else of the codes.
struct PackedCodes {
  const std::byte* data = nullptr;
  ElementType type = ElementType::kUint8;
  int64_t panel_bytes = 0;
};

// Rows of float32 parameters, one for each block along the rows that they apply to.
struct ParameterRows {
  const float* data = nullptr;
  int64_t panel_stride = 0;
};

// value = (code - zero) * scale
struct Scales {
  ParameterRows scales;
  ParameterRows zeros;  // If these are null, every code has `shared_zero`.
  int32_t shared_zero;
  int64_t row_stride;
  int64_t block;
  int64_t left_in_first_block;
  // The stored scales of the panels that come next, to fetch into the cache along the way.
  PackedCodes upcoming{};
  int64_t upcoming_row_bytes = 0;
};

// Rows of a tensor that an epilogue will touch, for a product to fetch while it sums the same rows.
struct UpcomingRows {
  const std::byte* data = nullptr;
  int64_t stride = 0;  // These two count bytes.
  int64_t length = 0;

  void fetch(int64_t first, int64_t count) const {
    const std::byte* row = data + first * stride;
    for (; count > 0 && length > 0; --count, row += stride) {
      for (int64_t byte = 0; byte < length; byte += 64)
        __builtin_prefetch(row + byte, 0, /*to the L2 cache*/ 2);
    }
  }
};
// The output, and a residual.
using EpilogueRows = std::array<UpcomingRows, 2>;

// What a product does to its finished sums while they are in registers: the addends are added in order, the
// rectifier is applied, and the result goes to `to`. All are whole panels wide.
struct PostOps {
  static constexpr size_t kMostAddends = 2;
  struct Addend {
    const float* data;
    int64_t row_stride;
  };
  // What is negative is multiplied by the slope, and the result is then held between floor and ceiling.
  struct Rectifier {
    float slope = 1;
    float floor = -std::numeric_limits<float>::infinity();
    float ceiling = std::numeric_limits<float>::infinity();
  };

  float* to = nullptr;  // If null, the sums go to c.
  int64_t to_stride = 0;
  size_t addend_count = 0;
  std::array<Addend, kMostAddends> addends{};
  std::optional<Rectifier> rectifier{};

  // The same for every step'th row from `first` on.
  PostOps of_rows(int64_t first, int64_t step = 1) const {
    PostOps part = *this;
    if (to) part.to += first * to_stride;
    part.to_stride *= step;
    for (size_t i = 0; i < addend_count; ++i)
      part.addends[i] = {addends[i].data + first * addends[i].row_stride, addends[i].row_stride * step};
    return part;
  }
};

}  // namespace tilefuse::cpu
