// The inner loops of products of int8 activations and weights in quads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/simd/products/packed.h"
#include "backend/cpu/simd/variants.h"

namespace tilefuse::cpu {

// The group size of nearly every quantized model. A loop over one group is so short that any overhead shows.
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
  int64_t group;  // A multiple of kStep, and at most 32 against weights that fit nibbles.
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
  bool is_b_widened = false;  // By widen_quads, as codes of 3, 5 or 6 bits must be.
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
  PostOps post_ops{};
};

// An IntegerProduct that reads the packed `scales` as they are stored, in place of `product.scales`. It takes
// one row of whole groups of kUsualGroup, each with a scale, and no zero point but a shared one of b.
using RowStream = void (*)(const IntegerProduct& product, const PackedCodes& scales);

struct IntegerLoops {
  int64_t tile_rows;      // Of the sums that stay in registers.
  int64_t rows_to_widen;  // From so many rows on, `widen_quads` repays its pass over nibbles.

  // The length of an encoded group, with its header.
  int64_t (*group_bytes)(int64_t group, ElementType weights);
  // ir::rotate_blocks with a factor of 1/32, bit for bit. `to` may be `from`.
  void (*rotate_row)(const float* from, int64_t depth, float* to);
  void (*encode_row)(const float* row, int64_t depth, const RowEncoding& encoding, std::byte* to);
  // Gives each code of one panel a byte, which saves work where many rows will read it.
  void (*widen_quads)(const PackedCodes& codes, int64_t depth, std::byte* to);
  RowStream (*find_row_stream)(ElementType codes, ElementType scales);  // It may give null.
  void (*multiply)(const IntegerProduct& product);
};

Variants<IntegerLoops> integer_variants();

}  // namespace tilefuse::cpu
