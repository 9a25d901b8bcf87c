// Softmax and the norms: a few rows at a time are transformed, and then stored through the epilogue. Rows of
// float32 are read where they lie and, if there is no epilogue, written where they belong.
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
        has_epilogue_(!epilogue.empty()),
        transform_(transform),
        views_(1 + context.step.inputs.size()) {}

  void run(const Tile& tile) const override {
    Grid::Cell cell = grid_[tile.index];
    const int64_t columns = cell.columns.size;
    const int64_t end = cell.rows.begin + cell.rows.size;
    const Matrix block = Matrix::of_floats(tile.scratch + epilogue_.scratch_floats(), padded(columns));
    for (; cell.rows.begin < end; cell.rows.begin += block_rows_) {
      const int64_t rows = std::min(block_rows_, end - cell.rows.begin);
      Matrix input = matrix_at(views_[1], cell);
      const Matrix output = matrix_at(views_[0], cell);
      if (!input.has_float_rows()) {
        simd().load(input, rows, columns, block.floats(), block.row_stride);
        input = block;
      }
      const bool is_final = !has_epilogue_ && output.has_float_rows();
      const Matrix& result = is_final ? output : block;
      transform_(simd(),
                 {rows, columns, input.floats(), input.row_stride, result.floats(), result.row_stride});
      if (!is_final)
        epilogue_.run({block, std::span(views_).subspan(2), cell}, rows, columns, output, tile.scratch);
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
    block_rows_ = std::clamp<int64_t>(kBlockFloats / stride, 1, RowBlock::kMostRows);
    return {.tiles = {grid_.count()}, .scratch_floats = epilogue_.scratch_floats() + block_rows_ * stride};
  }

  VectorProgram epilogue_;
  bool has_epilogue_;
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
  return make_row_kernel(context, {},
                         [](const InstructionSet& simd, const RowBlock& block) { simd.softmax(block); });
}

KernelPointer make_normalize(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Normalize>();
  if (!op) return nullptr;
  return make_row_kernel(context, op->epilogue, [op](const InstructionSet& simd, const RowBlock& block) {
    simd.normalize(block, static_cast<float>(op->epsilon), op->centered);
  });
}

}  // namespace tilefuse::cpu
