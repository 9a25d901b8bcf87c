// The inner loops of convolutions of 8-bit codes. Every instruction set gives the same sums, which wrap as
// int32 does and never saturate.
#pragma once

#include <cstdint>

#include "backend/cpu/simd/products/float_loops.h"

namespace tilefuse::cpu {

// A GatheredProduct whose terms are words of 32 bits. A word of a holds unsigned codes less the loops'
// `code_shift`, and one of b as many signed ones. With s as a row's sum of codes, an element is its sum of
// products + starts[column] - s * zeros[column].
struct CodeProduct {
  GatheredProduct words;  // It neither accumulates nor has post-ops.
  int64_t row_step;       // The usual distance from one row of a to the next.
  const int32_t* starts;
  const int32_t* zeros;  // Null if all are 0.
  bool gives_int32;      // If not, the elements are rounded to float32.
};

struct CodeLoops {
  // A product may read as much as this many row steps past its last row, and a panel more.
  static constexpr int64_t kOverrunRows = 16;

  // 1 where the CPU has dot products of bytes. Elsewhere it is 2, since sums of pairs of bytes would
  // saturate.
  int64_t code_bytes;
  uint8_t code_shift;  // 128 where those take only signed bytes, and otherwise 0.
  int64_t strip_rows;  // What repays one call of `multiply`.

  // Makes rows of int8 or uint8 unsigned, pads each with `zero` to a multiple of four codes, and shifts them.
  void (*encode_pixels)(const Matrix& from, int64_t rows, int64_t columns, uint8_t zero, float* to);
  // For codes of 2 bytes: turns each row of a panel of signed quads into two rows of pairs.
  void (*widen_quads)(const float* quads, int64_t rows, float* pairs);
  void (*multiply)(const CodeProduct& product);
};

Variants<CodeLoops> code_variants();

}  // namespace tilefuse::cpu
