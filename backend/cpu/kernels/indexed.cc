// The gathers and ScatterNd. Each pairs an element of one tensor, the result or the updates,
// with the element of the data that some indices name.
#include <cstring>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/indexing.h"

namespace tilefuse::cpu {
namespace {

class IndexedKernel final : public TiledKernel {
 public:
  IndexedKernel(const KernelContext& context, bool scatters) : TiledKernel(context), scatters_(scatters) {}

  void run(const Tile& tile) const override {
    if (!scatters_) return move(grid_[tile.index]);
    // Of updates to one place, the last must win, so one thread makes them all.
    ir::copy_elements(original_, output_);
    for (int64_t index = 0; index < grid_.count(); ++index) move(grid_[index]);
  }

 private:
  // All have the shape of the first. The last is where the data would be if each index were 0.
  enum View : size_t { kOwn, kIndices, kData, kViews };

  void move(const Grid::Cell& cell) const {
    switch (bits_of(views_[kOwn].type)) {
      case 8: return move_as<1>(cell);
      case 16: return move_as<2>(cell);
      case 32: return move_as<4>(cell);
      default: return move_as<8>(cell);
    }
  }

  template <int64_t kBytes>
  void move_as(const Grid::Cell& cell) const {
    views_[kIndices].type == ElementType::kInt64 ? move_by<kBytes, int64_t>(cell)
                                                 : move_by<kBytes, int32_t>(cell);
  }

  template <int64_t kBytes, class Index>
  void move_by(const Grid::Cell& cell) const {
    if (sizes_.size() != 1)
      return move_with<kBytes, Index>(cell, [&](const Index* tuple) { return offset_of(tuple); });
    move_with<kBytes, Index>(cell, [size = sizes_[0], stride = strides_[0]](const Index* index) {
      return resolved(*index, size) * stride;
    });
  }

  template <int64_t kBytes, class Index>
  void move_with(const Grid::Cell& cell, const auto offset_of) const {
    const Matrix own = matrix_at(views_[kOwn], cell);
    const Matrix indices = matrix_at(views_[kIndices], cell);
    const Matrix data = matrix_at(views_[kData], cell);
    const int64_t columns = cell.columns.size;
    const bool moves_slices = indices.column_stride == 0 && own.column_stride == 1 && data.column_stride == 1;
    const auto move = [scatters = scatters_](std::byte* one, std::byte* named, int64_t bytes) {
      std::memcpy(scatters ? named : one, scatters ? one : named, bytes);
    };
    for (int64_t row = 0; row < cell.rows.size; ++row) {
      const Index* tuple = reinterpret_cast<const Index*>(indices.data) + row * indices.row_stride;
      std::byte* one = own.data + row * own.row_stride * kBytes;
      std::byte* first = data.data + row * data.row_stride * kBytes;
      if (moves_slices) {
        move(one, first + offset_of(tuple) * kBytes, columns * kBytes);
        continue;
      }
      for (int64_t column = 0; column < columns; ++column, tuple += indices.column_stride)
        move(one + column * own.column_stride * kBytes,
             first + (column * data.column_stride + offset_of(tuple)) * kBytes, kBytes);
    }
  }

  static int64_t resolved(int64_t index, int64_t size) {
    const int64_t position = index < 0 ? index + size : index;
    if (position < 0 || position >= size) ir::refuse_index(index, size);
    return position;
  }

  int64_t offset_of(const auto* tuple) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < sizes_.size(); ++axis, tuple += tuple_stride_)
      offset += resolved(*tuple, sizes_[axis]) * strides_[axis];
    return offset;
  }

  // The indices' axes take the place of one of the data's.
  void pair_along(const ir::TensorView& data, const ir::TensorView& indices, int64_t axis) {
    sizes_ = {data.shape[axis]};
    strides_ = {data.strides[axis]};
    views_[kIndices].strides = ir::Extents::zeros(axis);
    for (const int64_t stride : indices.strides) views_[kIndices].strides.push_back(stride);
    views_[kIndices].strides.resize(views_[kOwn].rank());
    views_[kData].strides = data.strides.first(axis);
    views_[kData].strides.resize(axis + indices.rank());
    for (const int64_t stride : std::span(data.strides).subspan(axis + 1))
      views_[kData].strides.push_back(stride);
  }

  void pair_elements(const ir::TensorView& data, int64_t axis) {
    sizes_ = {data.shape[axis]};
    strides_ = {data.strides[axis]};
    views_[kData].strides[axis] = 0;
  }

  // The last axis of the indices holds a tuple, which names a slice of the data.
  void pair_slices(const ir::TensorView& data, const ir::TensorView& indices, size_t batch_axes) {
    const size_t tuple_axes = indices.rank() - 1;
    const auto depth = static_cast<size_t>(indices.shape.back());
    sizes_ = ir::Extents(std::span(data.shape).subspan(batch_axes, depth));
    strides_ = ir::Extents(std::span(data.strides).subspan(batch_axes, depth));
    tuple_stride_ = indices.strides.back();
    views_[kIndices].strides = indices.strides.first(tuple_axes);
    views_[kIndices].strides.resize(views_[kOwn].rank());
    views_[kData].strides = data.strides.first(batch_axes);
    views_[kData].strides.resize(tuple_axes);
    for (const int64_t stride : std::span(data.strides).subspan(batch_axes + depth))
      views_[kData].strides.push_back(stride);
  }

  Work divide(const ir::Evaluation& tensors) override {
    original_ = tensors.inputs[0];
    output_ = tensors.output();
    const ir::TensorView& data = scatters_ ? output_ : original_;
    views_ = {scatters_ ? tensors.inputs[2] : output_, tensors.inputs[1], data};
    if (const auto* op = step().op.as<ir::GatherElements>()) {
      pair_elements(data, op->axis);
    } else if (const auto* gather = step().op.as<ir::Gather>()) {
      pair_along(data, tensors.inputs[1], gather->axis);
    } else {
      pair_slices(data, tensors.inputs[1], scatters_ ? 0 : step().op.as<ir::GatherNd>()->batch_axes);
    }
    views_[kIndices].shape = views_[kData].shape = views_[kOwn].shape;
    grid_ = {};
    if (views_[kOwn].count() > 0) {
      ir::coalesce_axes(views_, 0, 2);
      grid_ = Grid::for_streaming(views_[kOwn].shape, /*keep_rows_whole=*/scatters_);
    }
    return {.tiles = {scatters_ ? 1 : grid_.count()}};
  }

  bool scatters_;
  ir::TensorView original_;
  ir::TensorView output_;
  std::array<ir::TensorView, kViews> views_;
  // Of the data's axes that the indices name.
  ir::Extents sizes_;
  ir::Extents strides_;
  int64_t tuple_stride_ = 0;
  Grid grid_;
};

}  // namespace

KernelPointer make_indexed(const KernelContext& context) {
  const ir::Op& op = context.step.op;
  const auto* scatter = op.as<ir::ScatterNd>();
  if (scatter ? scatter->combine != ir::Function::kCast
              : !op.as<ir::Gather>() && !op.as<ir::GatherElements>() && !op.as<ir::GatherNd>())
    return nullptr;
  const ElementType indices = context.plan.values[context.step.inputs[1]].type.element;
  if (indices != ElementType::kInt64 && indices != ElementType::kInt32) return nullptr;
  return std::make_unique<IndexedKernel>(context, scatter != nullptr);
}

}  // namespace tilefuse::cpu
