#pragma once

#include <span>
#include <vector>

#include "backend/cpu/microkernels/operand.h"

namespace tilefuse::cpu {

// Puts all the tensors of a matmul on the axes [batch..., rows, last], and merges the axes that can be
// merged: against a shared weight, the whole batch becomes more rows.
class ProductViews {
 public:
  ProductViews(size_t side_count, size_t prologue_side_count, Operand& a, Operand& b);

  // The operands must be bound to `tensors`. They are given their views on the new axes.
  void align(const ir::Evaluation& tensors, std::span<const ir::TensorView> prologue_sides);

  const ir::TensorView& output() const { return all_.front(); }
  std::span<const ir::TensorView> sides() const { return sides_; }
  std::span<const ir::TensorView> prologue_sides() const { return prologue_sides_; }

 private:
  void broadcast_to_output(const ir::Evaluation& tensors, std::span<const ir::TensorView> prologue_sides);
  void add_axis_of_one_row();
  void return_to_operands(bool kept_rows);

  Operand& a_;
  Operand& b_;
  std::vector<ir::TensorView> all_;  // The output, and then these four.
  std::span<ir::TensorView> sides_;
  std::span<ir::TensorView> prologue_sides_;
  std::span<ir::TensorView> of_a_;
  std::span<ir::TensorView> of_b_;
};

}  // namespace tilefuse::cpu
