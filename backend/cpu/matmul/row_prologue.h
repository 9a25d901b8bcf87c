#pragma once

#include <span>

#include "backend/cpu/tiled_kernel.h"
#include "backend/cpu/vector_program.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cpu {

// Runs an ir::RowPrologue on one row at a time, which stays in L1 until the microkernel has taken it.
class RowPrologue {
 public:
  RowPrologue(const ir::RowPrologue& op, const InstructionSet& simd)
      : op_(op), simd_(simd), program_(op.program, simd) {}

  void plan(int64_t depth, ScratchLayout& scratch) {
    program_offset_ = scratch.take(program_.scratch_floats());
    row_offset_ = scratch.take(depth);
  }

  // `row` is one whole row of x, and of the side inputs.
  const float* apply(Matrix x, std::span<const ir::TensorView> sides, const Grid::Cell& row,
                     const Tile& tile) const {
    const int64_t depth = row.columns.size;
    const Matrix result = Matrix::of_floats(tile.scratch + row_offset_, padded(depth));
    if (op_.normalizes) {
      if (!x.has_float_rows()) simd_.load(std::exchange(x, result), 1, depth, result.floats(), 0);
      simd_.normalize({1, depth, x.floats(), 0, result.floats(), 0}, static_cast<float>(op_.epsilon),
                      op_.centered);
      x = result;
    }
    if (!op_.normalizes || !op_.program.empty())
      program_.run({x, sides, row}, 1, depth, result, tile.scratch + program_offset_);
    return result.floats();
  }

 private:
  const ir::RowPrologue& op_;
  const InstructionSet& simd_;
  VectorProgram program_;
  int64_t program_offset_ = 0;
  int64_t row_offset_ = 0;
};

}  // namespace tilefuse::cpu
