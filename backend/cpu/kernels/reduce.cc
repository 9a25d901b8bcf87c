// A float reduction, such as mean pooling. The results lie in the lanes, and the reduced axes run down the
// rows of a block.
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/reductions.h"

namespace tilefuse::cpu {
namespace {

// This many partial results are kept for each column, which also keeps long sums accurate.
constexpr int64_t kBlockRows = 32;
constexpr int64_t kBlockColumns = 64;
constexpr int64_t kBlockFloats = kBlockRows * kBlockColumns;

class ReduceKernel final : public TiledKernel {
 public:
  ReduceKernel(const KernelContext& context, const ir::Reduce& op)
      : TiledKernel(context),
        op_(op),
        combine_(context.simd.find_loop(ir::monoid_of(op.reduction, ElementType::kFloat32).combine,
                                        ElementType::kFloat32)),
        identity_(static_cast<float>(ir::monoid_of(op.reduction, ElementType::kFloat32).identity.as_real())) {
  }

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const int64_t width = padded(cell.columns.size);
    const int64_t length = group_.shape.back();
    float* partial = tile.scratch;
    float* block = partial + kBlockFloats;
    const auto fold_in = [&](const float* rows, int64_t count) {
      combine_(Lanes::of(partial, width), Lanes::of(rows, width), {}, count, width, partial, width);
    };

    for (int64_t row = 0; row < cell.rows.size; ++row) {
      Matrix input = matrix_at(views_[1], cell).at(row, 0);
      input.row_stride = group_.strides.back();
      std::fill_n(partial, kBlockRows * width, identity_);
      ir::for_each_index(group_.shape.first(group_.rank() - 1), [&](const ir::Extents& outer) {
        const Matrix members = input.moved(group_.offset_of(outer));
        for (int64_t done = 0; done < length; done += kBlockRows) {
          const int64_t count = std::min(kBlockRows, length - done);
          simd().load(members.at(done, 0), count, cell.columns.size, block, width);
          fold_in(block, count);
        }
      });
      for (int64_t half = kBlockRows / 2; half > 0; half /= 2) fold_in(partial + half * width, half);
      if (op_.reduction == ir::Reduction::kMean) {
        for (float& sum : std::span(partial, width)) sum /= static_cast<float>(group_.count());
      }
      simd().store(partial, width, 1, cell.columns.size, matrix_at(views_[0], cell).at(row, 0));
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    views_ = {tensors.output(), tensors.inputs[0]};
    views_[1].shape = views_[0].shape;
    group_ = tensors.inputs[0];
    for (int64_t axis = 0; axis < std::ssize(group_.shape); ++axis) {
      if (!std::ranges::contains(op_.axes, axis)) group_.shape[axis] = 1;
    }
    ir::coalesce_axes({&group_, 1}, 0, 1);
    ir::coalesce_axes(views_, 0, 2);
    const ir::Extents& shape = views_[0].shape;
    grid_ = {shape.first(shape.size() - 2), {shape[shape.size() - 2], 1}, {shape.back(), kBlockColumns}};
    return {.tiles = {grid_.count()}, .scratch_floats = 2 * kBlockFloats};
  }

  const ir::Reduce& op_;
  Loop combine_;
  float identity_;
  std::array<ir::TensorView, 2> views_;  // The output, and the input's first slice along the axes.
  ir::TensorView group_;                 // The elements that make up the first result.
  Grid grid_;
};

}  // namespace

KernelPointer make_reduce(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Reduce>();
  if (!op || !ir::is_float32_or_half(context.plan.values[context.step.inputs[0]].type.element)) {
    return nullptr;
  }
  return std::make_unique<ReduceKernel>(context, *op);
}

}  // namespace tilefuse::cpu
