// The hardware prefetcher misses short rows that lie pages apart, so kernels prefetch them explicitly.
#pragma once

#include "backend/cpu/simd/instruction_set.h"
#include "support/memory.h"

namespace tilefuse::cpu {

enum class Intent { kRead, kWrite };

// To write a line, a core must first take it from whichever other core read it last.
template <Intent kIntent>
void prefetch(const Matrix& matrix, int64_t rows, int64_t columns) {
  const bool by_rows = matrix.column_stride == 1;
  if (!by_rows && matrix.row_stride != 1) return;
  const int64_t run_bytes = (by_rows ? columns : rows) * matrix.element_bits / 8;
  const int64_t step = (by_rows ? matrix.row_stride : matrix.column_stride) * matrix.element_bits / 8;
  const int64_t runs = step == 0 ? 1 : by_rows ? rows : columns;
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t byte = 0; byte < run_bytes; byte += kAlignment) {
      __builtin_prefetch(matrix.data + run * step + byte, kIntent == Intent::kWrite, /*to the L2 cache*/ 2);
    }
  }
}

}  // namespace tilefuse::cpu
