#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/tiling.h"
#include "ir/program.h"

namespace tilefuse::cpu {

// The inputs of a VectorProgram for one tile.
class ProgramInputs {
 public:
  ProgramInputs() = default;
  // An epilogue's: the op's own result, then the cell's part of each side input.
  ProgramInputs(const Matrix& result, std::span<const ir::TensorView> sides, const Grid::Cell& cell) {
    matrices_[count_++] = result;
    add(sides, cell);
  }

  void add(std::span<const ir::TensorView> views, const Grid::Cell& cell) {
    for (const ir::TensorView& view : views) matrices_[count_++] = matrix_at(view, cell);
  }
  std::span<Matrix> matrices() { return std::span(matrices_).first(count_); }
  const Matrix& operator[](size_t position) const { return matrices_[position]; }

 private:
  std::array<Matrix, ir::Program::kMaxInputs> matrices_;
  size_t count_ = 0;
};

// Runs an ir::Program that fits float lanes. It goes through a block small enough for L1 one instruction
// at a time, so the cost of interpreting is spread over a thousand elements, and no combination of
// functions needs a kernel of its own.
class VectorProgram {
 public:
  VectorProgram(const ir::Program& program, const InstructionSet& simd);

  int64_t scratch_floats() const { return buffer_count_ * kBlock; }

  // `output` may be the very same matrix as an input.
  void run(const ProgramInputs& inputs, int64_t rows, int64_t columns, const Matrix& output,
           float* scratch) const;

 private:
  static constexpr int64_t kBlock = 1536;

  struct Operation {
    ir::Instruction instruction;
    Loop loop = nullptr;  // If null, a kApply goes by its scalar definition.
    int64_t buffer = 0;
    std::array<float, kPanel> literal{};
  };

  void run_block(const ProgramInputs& inputs, Range rows, Range columns, const Matrix& output,
                 float* scratch) const;
  Lanes fetch(const Matrix& input, int64_t rows, int64_t columns, float* buffer) const;

  const InstructionSet& simd_;
  std::vector<Operation> operations_;
  int64_t buffer_count_ = 0;
};

}  // namespace tilefuse::cpu
