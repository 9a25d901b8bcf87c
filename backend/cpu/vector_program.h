#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <variant>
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
  void add(const Matrix& matrix) { matrices_[count_++] = matrix; }
  std::span<Matrix> matrices() { return std::span(matrices_).first(count_); }
  const Matrix& operator[](size_t position) const { return matrices_[position]; }

 private:
  std::array<Matrix, ir::Program::kMaxInputs> matrices_;
  size_t count_ = 0;
};

// Runs an ir::Program that fits float lanes. It goes through a block small enough for L1 one stage at a time.
// A stage is a chain of cheap functions, which stay in registers, or one costly function. So no combination
// of functions needs a kernel of its own.
class VectorProgram {
 public:
  VectorProgram(const ir::Program& program, const InstructionSet& simd);

  int64_t scratch_floats() const { return slot_count_ * kBlock; }

  // `output` may be the very same matrix as an input.
  void run(const ProgramInputs& inputs, int64_t rows, int64_t columns, const Matrix& output,
           float* scratch) const;

 private:
  class Compiler;

  static constexpr int64_t kBlock = 1536;
  static_assert(kBlock >= ChainOperand::kLocalFloats);
  // The operands of stages lie in slots: the output, then the inputs, then intermediate results. Each has a
  // block of scratch memory, which the first two kinds use only if they must be converted.
  static constexpr int kOutput = 0;
  static constexpr size_t kMostSlots = 1 + ir::Program::kMaxInputs + ir::Program::kMaxInstructions;
  using Slots = std::array<ChainOperand, kMostSlots>;

  // The forms in which all that read or write a slot can use a matrix where it lies, from the most lenient.
  enum class Access { kNone, kCodesOrFloats, kFloats, kWholePanels };

  struct Call {
    ir::Function function;
    Loop loop;  // If null, the function goes by its scalar definition.
    std::array<int, ir::kMaxArity> operands;
    std::array<std::array<float, kPanel>, ir::kMaxArity> literals;
    int result;
  };
  using Chain = std::vector<ChainStep>;

  bool run_whole(const ProgramInputs& inputs, int64_t rows, int64_t columns, const Matrix& output,
                 float* scratch) const;
  void run_block(const ProgramInputs& inputs, Range rows, Range columns, const Matrix& output,
                 float* scratch) const;
  bool can_use(int slot, const Matrix& matrix, int64_t columns) const;
  ChainOperand fetch(const Matrix& input, int64_t rows, int64_t columns, float* buffer) const;
  static void call(const Call& call, const Slots& slots, int64_t rows, int64_t columns);

  const InstructionSet& simd_;
  std::vector<std::variant<Chain, Call>> stages_;
  std::vector<Access> accesses_;  // For the output and the inputs.
  int slot_count_ = 0;
};

}  // namespace tilefuse::cpu
