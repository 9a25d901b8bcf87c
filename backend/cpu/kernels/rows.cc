// Softmax and the norms: each row is loaded as float32, transformed in the cache, and stored through
// the epilogue.
#include <limits>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/vector_program.h"
#include "ir/ops/reductions.h"

namespace tilefuse::cpu {
namespace {

template <class Transform>
class RowKernel final : public TiledKernel {
 public:
  RowKernel(const KernelContext& context, const ir::Program& epilogue, Transform transform)
      : TiledKernel(context),
        epilogue_(epilogue, context.simd),
        transform_(transform),
        views_(1 + context.step.inputs.size()) {}

  void run(const Tile& tile) const override {
    Grid::Cell cell = grid_[tile.index];
    const int64_t columns = cell.columns.size;
    const int64_t stride = padded(columns);
    const int64_t end = cell.rows.begin + cell.rows.size;
    float* block = tile.scratch + epilogue_.scratch_floats();
    for (; cell.rows.begin < end; cell.rows.begin += block_rows_) {
      const int64_t rows = std::min(block_rows_, end - cell.rows.begin);
      simd().load(matrix_at(views_[1], cell), rows, columns, block, stride);
      for (int64_t row = 0; row < rows; ++row) transform_(simd(), block + row * stride, columns);
      const ProgramInputs inputs(Matrix::of_floats(block, stride), std::span(views_).subspan(2), cell);
      epilogue_.run(inputs, rows, columns, matrix_at(views_[0], cell), tile.scratch);
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    constexpr int64_t kBlockFloats = 2048;  // Leaves room in L1 for the epilogue.
    views_[0] = tensors.output();
    for (size_t i = 1; i < views_.size(); ++i)
      views_[i] = tensors.inputs[i - 1].broadcast_to(views_[0].shape);
    ir::coalesce_axes(views_, 1, 2);
    grid_ = Grid::for_streaming(views_[0].shape, /*keep_rows_whole=*/true);
    const int64_t stride = padded(views_[0].shape.back());
    block_rows_ = std::max<int64_t>(kBlockFloats / stride, 1);
    return {.tiles = {grid_.count()}, .scratch_floats = epilogue_.scratch_floats() + block_rows_ * stride};
  }

  VectorProgram epilogue_;
  Transform transform_;
  std::vector<ir::TensorView> views_;  // The output, the input, then the side inputs.
  Grid grid_;
  int64_t block_rows_ = 0;
};

template <class Transform>
KernelPointer make_row_kernel(const KernelContext& context, const ir::Program& epilogue,
                              Transform transform) {
  const ElementType input = context.plan.values[context.step.inputs.front()].type.element;
  if (!ir::is_float32_or_half(input) || !epilogue.fits_float_lanes()) return nullptr;
  return std::make_unique<RowKernel<Transform>>(context, epilogue, transform);
}

}  // namespace

KernelPointer make_softmax(const KernelContext& context) {
  if (!context.step.op.as<ir::Softmax>()) return nullptr;
  return make_row_kernel(context, {}, [](const Primitives& simd, float* row, int64_t columns) {
    const int64_t count = padded(columns);
    std::fill(row + columns, row + count, -std::numeric_limits<float>::infinity());
    simd.scale(row, count, 1 / simd.exponentiate(row, count, simd.largest(row, count)));
  });
}

KernelPointer make_normalize(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Normalize>();
  if (!op) return nullptr;
  return make_row_kernel(context, op->epilogue, [op](const Primitives& simd, float* row, int64_t columns) {
    simd.normalize(row, columns, static_cast<float>(op->epsilon), op->centered);
  });
}

}  // namespace tilefuse::cpu
