// The inner loops that turn packed codes into float32, in memory or in the registers of a product.
#pragma once

#include <cstdint>

#include "backend/cpu/simd/products/float_loops.h"

namespace tilefuse::cpu {

// A Product with b decoded in registers. It takes at most kFewRows rows, and the depth and the scales' blocks
// must be positive multiples of the codes' run.
using PackedMultiply = void (*)(const Product& product, const PackedCodes& b, const Scales& scales);
inline constexpr int64_t kFewRows = 4;

struct DecodeLoops {
  // Between one panel of quads and [depth][kPanel] of float32, where the depth is rounded up. The first takes
  // the codes' bits as numbers, up to a whole run, and the second gives their values, up to a whole step.
  void (*pack_quads)(const float* numbers, int64_t depth, ElementType codes, uint32_t* to);
  void (*unpack_quads)(const PackedCodes& codes, int64_t depth, float* to);
  void (*apply_scales)(float* values, int64_t rows, int64_t padded_columns, int64_t stride,
                       const Scales& scales);
  // Null for codes that are only decoded into scratch memory.
  PackedMultiply (*find_packed_multiply)(ElementType codes, bool has_zeros);
  // A faster product of one row with MXFP4 weights, which gives the same bits by subtracting from exponents.
  // load_exponent_drops turns E8M0 scales into the amounts to subtract, which multiply_mxfp4_row takes as its
  // scales. It gives false if a scale is at an end of E8M0's range.
  bool (*load_exponent_drops)(const std::byte* e8m0, int64_t count, float* to);
  PackedMultiply multiply_mxfp4_row;
};

Variants<DecodeLoops> decode_variants();

}  // namespace tilefuse::cpu
