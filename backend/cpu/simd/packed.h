// What the inner loops for packed and quantized weights work on.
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

// Integers and FP4 lie in quads: a word holds four consecutive k of one column, a byte each. Codes of 4 bits
// or fewer take the low nibbles, and the next four k the high ones. Signed codes have their top bit
// flipped, so that every byte or nibble is unsigned.
struct Quads {
  int64_t depth_per_word;
  uint32_t flip;
  int32_t offset;  // A code is worth (its unsigned number - offset) * unit.
  float unit = 1;

  static constexpr Quads of(ElementType codes) {
    switch (codes) {
      using enum ElementType;
      case kInt8: return {4, 0x80, 0x80};
      case kUint8: return {4, 0, 0};
      case kInt4: return {8, 8, 8};
      case kInt2: return {8, 2, 2};
      case kFloat4E2m1: return {8, 0, 12, 0.5};  // Its unsigned number comes from a table.
      default: return {8, 0, 0};
    }
  }
  constexpr bool has_nibbles() const { return depth_per_word == 8; }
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

// What becomes of a product's finished sums: the addends are added in order, the rectifier is applied, and
// the result goes to `to`. All are whole panels wide.
struct Delivery {
  static constexpr size_t kMostAddends = 2;
  struct Addend {
    const float* data;
    int64_t row_stride;
  };
  // What is negative is multiplied by the slope, and what is then below the floor is raised to it.
  struct Rectifier {
    float slope = 1;
    float floor = -std::numeric_limits<float>::infinity();
  };

  float* to = nullptr;  // If null, the sums go to c.
  int64_t to_stride = 0;
  size_t addend_count = 0;
  std::array<Addend, kMostAddends> addends{};
  std::optional<Rectifier> rectifier{};
};

// Nearly every quantized model has these groups, and their loops are short enough for any overhead to show.
inline constexpr int64_t kUsualGroup = 32;

// An integer product takes a row of activations in groups along k. Each is this header and then its codes,
// in the form that the instruction set reads fastest.
struct GroupHeader {
  int32_t start;  // What the sum starts from, which takes off the weights' offset.
  int32_t sum;    // Of the codes.
  int32_t zero;
  float scale;
};

// How rows of float32 become such groups.
struct RowEncoding {
  int64_t group;  // A multiple of kStep, and at most 32 against weights in nibbles.
  ElementType weights;
  int32_t weight_zero;  // The Scales' shared_zero.
  // Either each group is scaled to fill int8 and rounded, or x * factor - shift is an int8 already.
  bool rounds;
  float factor = 1;
  float shift = 0;
};

// c = a · b, or c += a · b, where each group's product is exact, and is then scaled and added in float32, in
// order.
struct IntegerProduct {
  int64_t rows;
  int64_t panels;
  int64_t depth;  // It starts at a group, and is rounded up to kStep.
  int64_t group;
  const std::byte* a;
  int64_t a_stride;
  PackedCodes b;
  bool is_b_widened = false;  // By widen_nibbles.
  Scales scales;
  float* c;
  int64_t c_stride;
  bool accumulate = true;
  // [groups][c_stride]: the sums of b's columns, less their zeros. Null if a has no zero point.
  const int32_t* column_sums = nullptr;
  // If set, each group's exact product goes here instead, as [groups][rows][c_stride].
  int32_t* exact = nullptr;
  // Weights to fetch into the cache along the way: `next_bytes` of each panel.
  PackedCodes next{};
  int64_t next_bytes = 0;
  Delivery delivery{};
};

// The same product, with panels of scales as they are stored in place of its own. It is for one row of whole,
// usual groups that each have a scale, and no zero point but a shared one of b.
using RowStream = void (*)(const IntegerProduct& product, const PackedCodes& scales);

}  // namespace tilefuse::cpu
