// An instance norm of an image whose channels are dense. Its rows then lie across memory, so the channels go
// in the lanes: blocks of pixels each give a mean and a spread, those are merged in order, and a last phase
// applies them.
#include <cmath>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/vector_program.h"
#include "ir/ops/reductions.h"

namespace tilefuse::cpu {
namespace {

constexpr int64_t kBlockFloats = 8192;

// ($0 - $1) * $2, or the square of that difference.
ir::Program deviation(bool is_squared) {
  ir::Program program;
  const auto input = [&](int position) { return program.input(position, ElementType::kFloat32); };
  const ir::Register centered =
      program.apply(ir::Function::kSub, std::array{input(0), input(1)}, ElementType::kFloat32);
  program.apply(ir::Function::kMul, std::array{centered, is_squared ? centered : input(2)},
                ElementType::kFloat32);
  return program;
}

class ImageNormKernel final : public TiledKernel {
 public:
  ImageNormKernel(const KernelContext& context, const ir::Normalize& op)
      : TiledKernel(context),
        op_(op),
        sum_(context.simd.find_pool(ir::Function::kAdd, ElementType::kFloat32)),
        squares_(deviation(true), context.simd),
        normalized_(deviation(false), context.simd),
        epilogue_(op.epilogue, context.simd),
        views_(1 + context.step.inputs.size()) {}

  void run(const Tile& tile) const override {
    if (tile.phase == kMerge) return merge(tile);
    const Grid::Cell cell = grid_[tile.index];
    const auto [rows, columns] = std::pair(cell.rows.size, cell.columns.size);
    const Matrix block = Matrix::of_floats(tile.scratch + block_offset_, padded(columns));
    const Matrix statistics =
        statistics_of(cell.batch[0], tile.phase == kMeasure ? cell.rows.begin / grid_.rows.piece : 0, tile)
            .at(0, cell.columns.begin);
    ProgramInputs inputs;
    inputs.add(matrix_at(views_[1], cell));
    for (const int64_t row : {0, 1}) inputs.add(Matrix::of_floats(statistics.at(row, 0).floats(), 0));
    if (tile.phase == kApply) {
      normalized_.run(inputs, rows, columns, block, tile.scratch);
      return epilogue_.run({block, std::span(views_).subspan(2), cell}, rows, columns,
                           matrix_at(views_[0], cell), tile.scratch);
    }
    sum_({inputs[0], statistics, 1, columns, rows, inputs[0].row_stride, 1 / static_cast<float>(rows)});
    squares_.run(inputs, rows, columns, block, tile.scratch);
    sum_({block, statistics.at(1, 0), 1, columns, rows, block.row_stride, 1});
  }

 private:
  enum Phase : size_t { kMeasure, kMerge, kApply };

  // A row of means, and one of sums of squared deviations. Merging leaves the mean and the factor in the
  // first block's.
  Matrix statistics_of(int64_t image, int64_t block, const Tile& tile) const {
    const int64_t stride = padded(grid_.columns.extent);
    return Matrix::of_floats(tile.workspace + (image * grid_.rows.count() + block) * 2 * stride, stride);
  }

  void merge(const Tile& tile) const {
    const Partition panels{grid_.columns.extent, kPanel};
    const Range columns = panels[tile.index % panels.count()];
    const auto at = [&](int64_t block) {
      return statistics_of(tile.index / panels.count(), block, tile).at(0, columns.begin);
    };
    std::array<double, kPanel> means{};
    std::array<double, kPanel> squares{};
    for (int64_t block = 0; block < grid_.rows.count(); ++block) {
      const auto before = static_cast<double>(grid_.rows[block].begin);
      const auto own = static_cast<double>(grid_.rows[block].size);
      const double share = own / (before + own);
      const Matrix statistics = at(block);
      for (int64_t i = 0; i < columns.size; ++i) {
        const double gap = statistics.floats()[i] - means[i];
        means[i] += gap * share;
        squares[i] += statistics.at(1, i).floats()[0] + gap * gap * before * share;
      }
    }
    for (int64_t i = 0; i < columns.size; ++i) {
      *at(0).at(0, i).floats() = static_cast<float>(means[i]);
      *at(0).at(1, i).floats() = static_cast<float>(
          1 / std::sqrt(squares[i] / static_cast<double>(grid_.rows.extent) + op_.epsilon));
    }
  }

  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kBlockRows = 32;
    const ir::Extents& shape = tensors.output().shape;
    const ir::Extents by_pixel{0, 2, 1};
    views_[0] = tensors.output().transposed(by_pixel);
    for (size_t i = 1; i < views_.size(); ++i)
      views_[i] = tensors.inputs[i - 1].broadcast_to(shape).transposed(by_pixel);
    const Partition columns = Partition::even(shape[1], kBlockFloats / kBlockRows, kPanel);
    grid_ = {
        {shape[0]}, {shape[2], std::min<int64_t>(kBlockFloats / columns.piece, 4 * kBlockRows)}, columns};
    block_offset_ =
        std::max({squares_.scratch_floats(), normalized_.scratch_floats(), epilogue_.scratch_floats()});
    return {.tiles = {grid_.count(), shape[0] * ceil_div(shape[1], kPanel), grid_.count()},
            .scratch_floats = block_offset_ + kBlockFloats,
            .workspace_floats = shape[0] * grid_.rows.count() * 2 * padded(shape[1])};
  }

  const ir::Normalize& op_;
  PoolLoop sum_;
  VectorProgram squares_;
  VectorProgram normalized_;
  VectorProgram epilogue_;
  std::vector<ir::TensorView>
      views_;  // As [batch, pixels, channels]: the output, the input, then the side inputs.
  Grid grid_;
  int64_t block_offset_ = 0;
};

}  // namespace

KernelPointer make_image_norm(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Normalize>();
  if (!op || !op->centered || !op->epilogue.fits_float_lanes()) return nullptr;
  const runtime::Value& input = context.plan.values[context.step.inputs[0]];
  const runtime::Value& output = context.plan.values[context.step.outputs[0]];
  const bool suits = input.type.element == ElementType::kFloat32 && input.type.rank() == 3 &&
                     input.layout.strides[1] == 1 && input.type.shape[1] == output.type.shape.at(1) &&
                     context.step.destinations[0].axis_order == ir::Axes{0, 2, 1};
  return suits ? std::make_unique<ImageNormKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
