// A float reduction, such as mean pooling. A long one that is dense in memory lies across the lanes. For any
// other the results do. A very long one is cut into parts at fixed positions, so that threads can share it
// without changing its bits.
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/reductions.h"

namespace tilefuse::cpu {
namespace {

// Elements are combined in float32 a block at a time, and the blocks' results in double, which keeps long
// sums accurate.
constexpr int64_t kBlockRows = 64;
constexpr int64_t kBlockColumns = 128;
constexpr int64_t kBlockRun = 2048;
constexpr int64_t kPartBlocks = 16;
// Shorter runs would not repay combining the lanes for each result.
constexpr int64_t kLongRun = 256;

void combine(ir::Function function, std::span<double> totals, const auto* values) {
  const auto each = [&](const auto& combined) {
#pragma omp simd
    for (size_t i = 0; i < totals.size(); ++i)
      totals[i] = combined(totals[i], static_cast<double>(values[i]));
  };
  switch (function) {
    case ir::Function::kAdd: return each(std::plus());
    case ir::Function::kMul: return each(std::multiplies());
    case ir::Function::kMin: return each([](double x, double y) { return y < x || y != y ? y : x; });
    default: return each([](double x, double y) { return y > x || y != y ? y : x; });
  }
}

class ReduceKernel final : public TiledKernel {
 public:
  ReduceKernel(const KernelContext& context, const ir::Reduce& op)
      : TiledKernel(context),
        op_(op),
        monoid_(ir::monoid_of(op.reduction, ElementType::kFloat32)),
        pool_rows_(context.simd.find_pool(monoid_.combine, ElementType::kFloat32)),
        fold_run_(context.simd.find_fold(monoid_.combine)),
        identity_(static_cast<float>(monoid_.identity.as_real())) {}

  void run(const Tile& tile) const override {
    const int64_t parts = parts_.count();
    const int64_t index = tile.phase == kParts ? tile.index / parts : tile.index;
    const Grid::Cell cell = grid_[index];
    const int64_t columns = cell.columns.size;
    const auto kept = [&](int64_t part) {
      return std::span(
          reinterpret_cast<double*>(tile.workspace) + (index * parts + part) * grid_.columns.piece, columns);
    };
    const Matrix input = matrix_at(views_[1], cell);
    if (tile.phase == kParts)
      return reduce(input, parts_[tile.index % parts], kept(tile.index % parts), tile.scratch);

    std::array<double, kBlockColumns> own;
    for (int64_t row = 0; row < cell.rows.size; ++row) {
      const std::span totals = parts > 1 ? kept(0) : std::span(own.data(), columns);
      if (parts <= 1) reduce(input.at(row, 0), {0, parts_.extent}, totals, tile.scratch);
      for (int64_t part = 1; part < parts; ++part) combine(monoid_.combine, totals, kept(part).data());
      store(totals, matrix_at(views_[0], cell).at(row, 0), tile.scratch);
    }
  }

 private:
  enum Phase : size_t { kParts, kResults };

  bool has_long_runs() const { return group_.strides.back() == 1 && group_.shape.back() >= kLongRun; }

  void store(std::span<const double> totals, const Matrix& to, float* results) const {
    const float divisor = op_.reduction == ir::Reduction::kMean ? static_cast<float>(group_.count()) : 1;
#pragma omp simd
    for (size_t i = 0; i < totals.size(); ++i) results[i] = static_cast<float>(totals[i]) / divisor;
    simd().store(results, 0, 1, std::ssize(totals), to);
  }

  // Combines some blocks of the groups that start along a row.
  void reduce(const Matrix& input, Range blocks, std::span<double> totals, float* scratch) const {
    std::ranges::fill(totals, monoid_.identity.as_real());
    for (int64_t index = blocks.begin; index < blocks.begin + blocks.size; ++index) {
      const int64_t run = index / blocks_.count();
      const Range block = blocks_[index - run * blocks_.count()];
      const int64_t offset =
          run == 0 ? 0 : group_.offset_of(ir::index_at(group_.shape.first(group_.rank() - 1), run));
      Matrix members = input.moved(offset + block.begin * group_.strides.back());
      members.row_stride = group_.strides.back();
      has_long_runs() ? fold_runs(members.transposed(), std::ssize(totals), block.size, scratch)
                      : pool_columns(members, block.size, std::ssize(totals), scratch);
      combine(monoid_.combine, totals, scratch);
    }
  }

  // These two leave their results at the start of the scratch memory.
  void fold_runs(const Matrix& runs, int64_t count, int64_t length, float* scratch) const {
    float* converted = scratch + kBlockColumns;
    for (int64_t i = 0; i < count; ++i) {
      if (!runs.has_float_rows()) simd().load(runs.at(i, 0), 1, length, converted, 0);
      scratch[i] = fold_run_(runs.has_float_rows() ? runs.at(i, 0).floats() : converted, length, identity_);
    }
  }

  void pool_columns(Matrix members, int64_t rows, int64_t columns, float* scratch) const {
    if (!members.has_float_rows()) {
      simd().load(members, rows, columns, scratch + kBlockColumns, padded(columns));
      members = Matrix::of_floats(scratch + kBlockColumns, padded(columns));
    }
    pool_rows_({members, Matrix::of_floats(scratch, 0), 1, columns, rows, members.row_stride, 1});
  }

  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kTileElements = kPartBlocks * kBlockRun;
    views_ = {tensors.output(), tensors.inputs[0]};
    views_[1].shape = views_[0].shape;
    group_ = tensors.inputs[0];
    for (int64_t axis = 0; axis < std::ssize(group_.shape); ++axis) {
      if (!std::ranges::contains(op_.axes, axis)) group_.shape[axis] = 1;
    }
    ir::coalesce_axes({&group_, 1}, 0, 1);
    ir::coalesce_axes(views_, 0, 2);
    blocks_ = {group_.shape.back(), has_long_runs() ? kBlockRun : kBlockRows};
    parts_ = {group_.shape.first(group_.rank() - 1).product() * blocks_.count(), kPartBlocks};
    if (group_.count() <= kPartBlocks * kBlockRows) parts_.piece = std::max<int64_t>(parts_.extent, 1);

    const ir::Extents& shape = views_[0].shape;
    const int64_t results = std::max<int64_t>(kTileElements / (group_.count() + 1), 1);
    const int64_t columns =
        std::min(has_long_runs() ? std::min(results, kBlockColumns) : kBlockColumns, shape.back());
    const bool has_parts = parts_.count() > 1;
    grid_ = {shape.first(shape.size() - 2),
             {shape[shape.size() - 2], has_parts ? 1 : std::max<int64_t>(results / columns / 4, 1)},
             {shape.back(), columns}};
    const int64_t parts = has_parts ? grid_.count() * parts_.count() : 0;
    return {.tiles = {parts, grid_.count()},
            .scratch_floats = kBlockColumns + kBlockRows * kBlockColumns,
            .workspace_floats = 2 * parts * columns};
  }

  const ir::Reduce& op_;
  ir::Monoid monoid_;
  PoolLoop pool_rows_;
  Fold fold_run_;
  float identity_;
  std::array<ir::TensorView, 2> views_;  // The output, and the input's first slice along the axes.
  ir::TensorView group_;                 // The elements that make up the first result.
  Partition blocks_;                     // Of each of its runs.
  Partition parts_;                      // Of all its blocks.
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
