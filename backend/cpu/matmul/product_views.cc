#include "backend/cpu/matmul/product_views.h"

#include <algorithm>

#include "ir/ops/matmul.h"

namespace tilefuse::cpu {
namespace {

size_t row_axis(const ir::TensorView& view) { return view.rank() - 2; }
bool varies_by_row(const ir::TensorView& view) { return view.strides[row_axis(view)] != 0; }

}  // namespace

ProductViews::ProductViews(size_t side_count, size_t prologue_side_count, Operand& a, Operand& b)
    : a_(a),
      b_(b),
      all_(1 + side_count + prologue_side_count + a.views().size() + b.views().size()),
      sides_(std::span(all_).subspan(1, side_count)),
      prologue_sides_(std::span(all_).subspan(1 + side_count, prologue_side_count)),
      of_a_(std::span(all_).subspan(1 + side_count + prologue_side_count, a.views().size())),
      of_b_(std::span(all_).last(b.views().size())) {}

void ProductViews::align(const ir::Evaluation& tensors, std::span<const ir::TensorView> prologue_sides) {
  broadcast_to_output(tensors, prologue_sides);
  // Blocks of several rows start afresh in each matrix.
  const bool keeps_rows = a_.block_rows != 1 && a_.block_rows < output().shape[row_axis(output())];
  ir::coalesce_axes(all_, keeps_rows ? 2 : 1, 2);
  // With a single row, the axis that is left in its place may be one along which b changes.
  if (std::ranges::any_of(of_b_, varies_by_row)) add_axis_of_one_row();
  return_to_operands(keeps_rows);
}

// b's own row axis is K, so for now its views stand still along the output's rows.
void ProductViews::broadcast_to_output(const ir::Evaluation& tensors,
                                       std::span<const ir::TensorView> prologue_sides) {
  const ir::Extents& shape = (all_.front() = tensors.output()).shape;
  const auto over_the_rows = [&](const ir::TensorView& view) {
    ir::TensorView aligned = ir::broadcast_batch(view, shape);
    aligned.shape[row_axis(aligned)] = shape[row_axis(aligned)];
    return aligned;
  };
  std::ranges::transform(tensors.inputs.last(sides_.size()), sides_.begin(),
                         [&](const ir::TensorView& side) { return side.broadcast_to(shape); });
  std::ranges::transform(prologue_sides, prologue_sides_.begin(), [&](const ir::TensorView& side) {
    return over_the_rows(side.broadcast_to(tensors.inputs[0].shape));
  });
  std::ranges::transform(a_.views(), of_a_.begin(), over_the_rows);
  std::ranges::transform(b_.views(), of_b_.begin(), [&](const ir::TensorView& view) {
    return over_the_rows(view.narrowed(row_axis(view), 0, 1));
  });
}

void ProductViews::add_axis_of_one_row() {
  for (ir::TensorView& view : all_) {
    view.shape.push_back(view.shape.back());
    view.strides.push_back(view.strides.back());
    view.shape[row_axis(view)] = 1;
    view.strides[row_axis(view)] = 0;
  }
}

void ProductViews::return_to_operands(bool kept_rows) {
  // Merged rows have a parameter each, or one for all.
  if (!kept_rows) a_.block_rows = std::ranges::any_of(of_a_.subspan(1), varies_by_row) ? 1 : kEndless;
  std::ranges::copy(of_a_, a_.views().begin());
  for (size_t part = 0; part < of_b_.size(); ++part) {
    ir::TensorView& own = b_.views()[part];
    of_b_[part].strides[row_axis(of_b_[part])] = own.strides[row_axis(own)];
    own = of_b_[part];
  }
}

}  // namespace tilefuse::cpu
