// A float reduction, such as mean pooling. A long one that is dense in memory lies across the lanes. For any
// other the results do, and rows of a block are folded into rows of partial results.
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/reductions.h"

namespace tilefuse::cpu {
namespace {

// This many partial results are kept for each column, which also keeps long sums accurate.
constexpr int64_t kBlockRows = 32;
constexpr int64_t kBlockColumns = 64;
constexpr int64_t kBlockFloats = kBlockRows * kBlockColumns;
// Shorter runs would not repay combining the lanes for each result.
constexpr int64_t kLongRun = 4 * kBlockColumns;

class ReduceKernel final : public TiledKernel {
 public:
  ReduceKernel(const KernelContext& context, const ir::Reduce& op)
      : TiledKernel(context),
        op_(op),
        monoid_(ir::monoid_of(op.reduction, ElementType::kFloat32)),
        combine_(context.simd.find_loop(monoid_.combine, ElementType::kFloat32)),
        fold_run_(context.simd.find_fold(monoid_.combine)),
        identity_(static_cast<float>(monoid_.identity.as_real())) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    for (int64_t row = 0; row < cell.rows.size; ++row) {
      const Matrix input = matrix_at(views_[1], cell).at(row, 0);
      float* results = tile.scratch;
      float* partial = results + kBlockColumns;
      if (has_long_runs()) {
        for (int64_t column = 0; column < cell.columns.size; ++column)
          results[column] = reduce_runs(input.at(0, column), partial);
      } else {
        reduce_columns(input, cell.columns.size, results);
      }
      if (op_.reduction == ir::Reduction::kMean) {
        for (float& sum : std::span(results, cell.columns.size)) sum /= static_cast<float>(group_.count());
      }
      simd().store(results, 0, 1, cell.columns.size, matrix_at(views_[0], cell).at(row, 0));
    }
  }

 private:
  bool has_long_runs() const { return group_.strides.back() == 1 && group_.shape.back() >= kLongRun; }

  void fold(float* partial, const float* more, int64_t count) const {
    combine_(Lanes::of(partial, 0), Lanes::of(more, 0), {}, 1, count, partial, 0);
  }

  void for_each_run(const Matrix& first, const auto& visit) const {
    ir::for_each_index(group_.shape.first(group_.rank() - 1),
                       [&](const ir::Extents& outer) { visit(first.moved(group_.offset_of(outer))); });
  }

  // Uses two blocks from `partial` on, and leaves its results at the start.
  void reduce_columns(Matrix input, int64_t columns, float* partial) const {
    const int64_t width = padded(columns);
    const int64_t length = group_.shape.back();
    float* block = partial + kBlockFloats;
    input.row_stride = group_.strides.back();
    std::fill_n(partial, kBlockRows * width, identity_);
    for_each_run(input, [&](const Matrix& members) {
      for (int64_t done = 0; done < length; done += kBlockRows) {
        const int64_t count = std::min(kBlockRows, length - done);
        simd().load(members.at(done, 0), count, columns, block, width);
        fold(partial, block, count * width);
      }
    });
    for (int64_t half = kBlockRows / 2; half > 0; half /= 2)
      fold(partial, partial + half * width, half * width);
  }

  // The blocks' results are combined in double, which keeps long sums accurate.
  float reduce_runs(Matrix input, float* block) const {
    const int64_t length = group_.shape.back();
    input.column_stride = 1;
    ir::Scalar result = monoid_.identity;
    for_each_run(input, [&](const Matrix& members) {
      for (int64_t done = 0; done < length; done += kBlockFloats) {
        const int64_t count = std::min(kBlockFloats, length - done);
        const Matrix piece = members.at(0, done);
        if (!piece.has_float_rows()) simd().load(piece, 1, count, block, 0);
        const float part = fold_run_(piece.has_float_rows() ? piece.floats() : block, count, identity_);
        result = ir::apply(monoid_.combine, {result, ir::Scalar::real(part)});
      }
    });
    return static_cast<float>(result.as_real());
  }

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
    grid_ = {shape.first(shape.size() - 2),
             {shape[shape.size() - 2], 1},
             {shape.back(), has_long_runs() ? std::clamp<int64_t>(16 * kBlockFloats / (group_.count() + 1), 1,
                                                                  kBlockColumns)
                                            : kBlockColumns}};
    return {.tiles = {grid_.count()}, .scratch_floats = kBlockColumns + 2 * kBlockFloats};
  }

  const ir::Reduce& op_;
  ir::Monoid monoid_;
  Loop combine_;
  Fold fold_run_;
  float identity_;
  std::array<ir::TensorView, 2> views_;  // The output, and the input's first slice along the axes.
  ir::TensorView group_;                 // The elements that make up the first result.
  Grid grid_;
};

}  // namespace

KernelPointer make_reduce(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Reduce>();
  if (!op || !ir::is_float32_or_half(context.plan.values[context.step.inputs[0]].type.element))
    return nullptr;
  return std::make_unique<ReduceKernel>(context, *op);
}

}  // namespace tilefuse::cpu
