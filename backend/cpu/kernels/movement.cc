// Steps that only move elements, of any type.
#include <cstring>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"

namespace tilefuse::cpu {
namespace {

// Copy, and Concat, which is one copy for each of its inputs.
class CopyKernel final : public TiledKernel {
 public:
  CopyKernel(const KernelContext& context, std::optional<int64_t> concat_axis)
      : TiledKernel(context), concat_axis_(concat_axis), parts_(context.step.inputs.size()) {}

  void run(const Tile& tile) const override {
    const Part& part = *std::ranges::upper_bound(parts_, tile.index, {}, &Part::end_tile);
    const Grid::Cell cell = part.grid[part.end_tile - 1 - tile.index];
    const auto rectangle = [&](const ir::TensorView& view) {
      const Matrix matrix = matrix_at(view, cell);
      return ir::TensorView{view.type,
                            {cell.rows.size, cell.columns.size},
                            {matrix.row_stride, matrix.column_stride},
                            matrix.data};
    };
    ir::copy_elements(rectangle(part.views[1]), rectangle(part.views[0]));
  }

 private:
  struct Part {
    std::array<ir::TensorView, 2> views;  // To and from.
    Grid grid;
    int64_t end_tile = 0;
  };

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
      part.end_tile = tiles += part.grid.count();
    }
    return {.tiles = {tiles}};
  }

  std::optional<int64_t> concat_axis_;
  std::vector<Part> parts_;
};

// Copies one slice of the data for each index, as an embedding lookup does.
class GatherKernel final : public TiledKernel {
 public:
  GatherKernel(const KernelContext& context, int64_t axis) : TiledKernel(context), axis_(axis) {}

  void run(const Tile& tile) const override {
    const ir::TensorView& data = tensors_.inputs[0];
    const ir::TensorView& indices = tensors_.inputs[1];
    ir::TensorView from = source_slice_;
    ir::TensorView to = target_slice_;
    const bool is_dense = from.is_dense() && to.is_dense();
    const int64_t width = ir::bytes_of(from.type);
    const int64_t bytes = from.count() * width;

    const Range lookups = lookups_[tile.index];
    for (int64_t lookup = lookups.begin; lookup < lookups.begin + lookups.size; ++lookup) {
      const ir::Extents target = ir::index_at(lookup_shape_, lookup);
      const ir::Scalar index = indices.get(ir::Extents(std::span(target).subspan(axis_)));
      ir::Extents source = target.first(axis_);
      source.push_back(ir::resolve_index(index, data.shape[axis_]));
      from.data = data.data + data.offset_of(source) * width;
      to.data = tensors_.output().data + tensors_.output().offset_of(target) * width;
      if (is_dense) {
        std::memcpy(to.data, from.data, bytes);
      } else {
        ir::copy_elements(from, to);
      }
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kTileElements = 16384;
    constexpr int64_t kLookupCost = 64;  // In elements copied.
    tensors_ = tensors;
    lookup_shape_ = tensors.output().shape.first(axis_ + tensors.inputs[1].rank());
    source_slice_ = tensors.inputs[0].at(ir::Extents::zeros(axis_ + 1));
    target_slice_ = tensors.output().at(ir::Extents::zeros(lookup_shape_.size()));
    lookups_ =
        Partition::even(lookup_shape_.product(), kTileElements / (source_slice_.count() + kLookupCost));
    return {.tiles = {lookups_.count()}};
  }

  int64_t axis_;
  ir::Evaluation tensors_;
  ir::Extents lookup_shape_;  // The output's axes up to those of one slice.
  ir::TensorView source_slice_;
  ir::TensorView target_slice_;
  Partition lookups_;
};

}  // namespace

KernelPointer make_copy(const KernelContext& context) {
  if (const auto* concat = context.step.op.as<ir::Concat>())
    return std::make_unique<CopyKernel>(context, concat->axis);
  return context.step.op.as<ir::Copy>() ? std::make_unique<CopyKernel>(context, std::nullopt) : nullptr;
}

KernelPointer make_gather(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Gather>();
  return op ? std::make_unique<GatherKernel>(context, op->axis) : nullptr;
}

}  // namespace tilefuse::cpu
