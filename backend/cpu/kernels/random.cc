#include "ir/ops/random.h"

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

class RandomKernel final : public TiledKernel {
 public:
  RandomKernel(const KernelContext& context, const ir::Random& op) : TiledKernel(context), op_(op) {}

  void run(const Tile& tile) const override {
    const uint64_t key = op_.current_key(operands_);
    const Grid::Cell cell = grid_[tile.index];
    const Matrix matrix = matrix_at(output_, cell);
    const int64_t first = row_major_.offset_of(cell.batch) + cell.columns.begin;
    for (int64_t row = 0; row < cell.rows.size; ++row) {
      auto* to = reinterpret_cast<float*>(matrix.at(row, 0).data);
      const int64_t start = first + (cell.rows.begin + row) * output_.shape.back();
      for (int64_t i = 0; i < cell.columns.size; ++i)
        to[i * matrix.column_stride] = ir::Random::draw<float>(key, start + i);
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    operands_ = tensors.inputs;
    output_ = tensors.output();
    ir::coalesce_axes({&output_, 1}, 0, 2);
    row_major_ = ir::TensorView::dense(output_.type, output_.shape, nullptr);
    grid_ = Grid::for_streaming(output_.shape, /*keep_rows_whole=*/false);
    return {.tiles = {grid_.count()}};
  }

  const ir::Random& op_;
  std::span<const ir::TensorView> operands_;
  ir::TensorView output_;
  ir::TensorView row_major_;  // Its offsets are the output's positions.
  Grid grid_;
};

}  // namespace

KernelPointer make_random(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Random>();
  return op && op->type == ElementType::kFloat32 ? std::make_unique<RandomKernel>(context, *op) : nullptr;
}

}  // namespace tilefuse::cpu
