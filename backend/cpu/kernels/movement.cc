// Steps that only move elements, of any type.
#include <bit>
#include <cstring>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"

namespace tilefuse::cpu {
namespace {

template <size_t kBytes>
void copy_strided_as(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  if (columns < std::min<int64_t>(rows, 8))
    return copy_strided_as<kBytes>(from.transposed(), to.transposed(), columns, rows);
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* source = from.at(row, 0).data;
    std::byte* target = to.at(row, 0).data;
    for (int64_t column = 0; column < columns; ++column)
      std::memcpy(target + column * to.column_stride * int64_t{kBytes},
                  source + column * from.column_stride * int64_t{kBytes}, kBytes);
  }
}

void copy_strided(const Matrix& from, const Matrix& to, int64_t rows, int64_t columns) {
  constexpr std::array kByWidth{copy_strided_as<1>, copy_strided_as<2>, copy_strided_as<4>,
                                copy_strided_as<8>};
  kByWidth[std::countr_zero<uint64_t>(to.element_bits / 8)](from, to, rows, columns);
}

// Copy, and Concat, which is one copy for each of its inputs.
class CopyKernel final : public TiledKernel {
 public:
  CopyKernel(const KernelContext& context, std::optional<int64_t> concat_axis)
      : TiledKernel(context), concat_axis_(concat_axis), parts_(context.step.inputs.size()) {}

  void run(const Tile& tile) const override {
    const Part& part = *std::ranges::upper_bound(parts_, tile.index, {}, &Part::end_tile);
    const Grid::Cell cell = part.grid[part.end_tile - 1 - tile.index];
    const Matrix to = matrix_at(part.views[0], cell);
    const Matrix from = matrix_at(part.views[1], cell);
    if (part.planes > 1) {
      simd().interleave({from.floats(), from.row_stride, part.plane_stride, part.planes, to.floats(),
                         to.row_stride, cell.rows.size, cell.columns.size});
    } else if (to.column_stride == 1 && from.column_stride == 1 && cell.columns.size >= kShortRow) {
      for (int64_t row = 0; row < cell.rows.size; ++row)
        std::memcpy(to.at(row, 0).data, from.at(row, 0).data, cell.columns.size * to.element_bits / 8);
    } else {
      copy_strided(from, to, cell.rows.size, cell.columns.size);
    }
  }

 private:
  static constexpr int64_t kShortRow = 8;

  struct Part {
    std::array<ir::TensorView, 2> views;  // To and from.
    Grid grid;
    int64_t end_tile = 0;
    int64_t planes = 1;
    int64_t plane_stride = 0;
  };

  // A last axis of a few elements that come from different rows, as in a shuffle of channels, leaves the
  // views.
  static void split_off_planes(Part& part) {
    auto& [to, from] = part.views;
    const size_t rank = to.rank();
    const int64_t planes = to.shape.back();
    const bool interleaves = bits_of(to.type) == 32 && planes >= 2 && planes <= 4 && to.strides.back() == 1 &&
                             to.strides[rank - 2] == planes && from.strides[rank - 2] == 1;
    part.planes = interleaves ? planes : 1;
    if (!interleaves) return;
    part.plane_stride = from.strides.back();
    for (ir::TensorView& view : part.views) {
      view.shape.resize(rank - 1);
      view.strides.resize(rank - 1);
    }
    ir::coalesce_axes(part.views, 1, 2);
    part.grid = Grid::for_streaming(to.shape, /*keep_rows_whole=*/false);
  }

  Work divide(const ir::Evaluation& tensors) override {
    int64_t tiles = 0;
    int64_t start = 0;
    for (size_t i = 0; i < parts_.size(); ++i) {
      Part& part = parts_[i];
      part.views = {tensors.output(), tensors.inputs[i]};
      if (concat_axis_) {
        const int64_t length = tensors.inputs[i].shape[*concat_axis_];
        part.views[0] =
            tensors.output().narrowed(*concat_axis_, std::exchange(start, start + length), length);
      }
      part.grid = arrange_for_streaming(part.views);
      split_off_planes(part);
      part.end_tile = tiles += part.grid.count();
    }
    return {.tiles = {tiles}};
  }

  std::optional<int64_t> concat_axis_;
  std::vector<Part> parts_;
};

}  // namespace

KernelPointer make_copy(const KernelContext& context) {
  if (const auto* concat = context.step.op.as<ir::Concat>())
    return std::make_unique<CopyKernel>(context, concat->axis);
  return context.step.op.as<ir::Copy>() ? std::make_unique<CopyKernel>(context, std::nullopt) : nullptr;
}

}  // namespace tilefuse::cpu
