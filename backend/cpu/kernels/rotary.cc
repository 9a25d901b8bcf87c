#include "backend/cpu/kernels/rotary.h"

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/rotary.h"

namespace tilefuse::cpu {
namespace {

// The members of pair i are at kStride * i, and `distance` further on.
template <int64_t kStride>
void turn(float* x, const float* cos, const float* sin, int64_t pairs, int64_t distance) {
#pragma omp simd
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t a = kStride * pair;
    const int64_t b = a + distance;
    const float first = x[a];
    const float second = x[b];
    x[a] = first * cos[a] - second * sin[a];
    x[b] = second * cos[b] + first * sin[b];
  }
}

class RotaryKernel final : public TiledKernel {
 public:
  RotaryKernel(const KernelContext& context, const ir::Rotary& op) : TiledKernel(context), op_(op) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const int64_t stride = padded(cell.columns.size);
    const int64_t part_floats = grid_.rows.piece * stride;
    const auto loaded = [&](size_t view) {
      const Matrix stored = matrix_at(views_[view], cell);
      if (view != kX && stored.has_float_rows()) return stored;
      float* copy = tile.scratch + view * part_floats;
      simd().load(stored, cell.rows.size, views_[view].shape.back(), copy, stride);
      return Matrix::of_floats(copy, stride);
    };
    const Matrix x = loaded(kX);
    const Matrix cos = loaded(kCos);
    const Matrix sin = loaded(kSin);
    for (int64_t row = 0; row < cell.rows.size; ++row) {
      turn_row(x.at(row, 0).floats(), cos.at(row, 0).floats(), sin.at(row, 0).floats(),
               views_[kCos].shape.back(), op_.interleaved);
    }
    simd().store(x.floats(), stride, cell.rows.size, cell.columns.size, matrix_at(views_[kOutput], cell));
  }

 private:
  enum View : size_t { kX, kCos, kSin, kOutput };

  Work divide(const ir::Evaluation& tensors) override {
    views_[kOutput] = tensors.output();
    for (const size_t view : {kX, kCos, kSin})
      views_[view] = ir::broadcast_rows(tensors.inputs[view], tensors.output().shape);
    ir::coalesce_axes(views_, 1, 2);
    grid_ = Grid::for_streaming(views_[kOutput].shape, /*keep_rows_whole=*/true);
    return {.tiles = {grid_.count()}, .scratch_floats = 3 * grid_.rows.piece * grid_.columns.piece};
  }

  const ir::Rotary& op_;
  std::array<ir::TensorView, kOutput + 1> views_;
  Grid grid_;
};

}  // namespace

void turn_row(float* x, const float* cos, const float* sin, int64_t angles, bool is_interleaved) {
  is_interleaved ? turn<2>(x, cos, sin, angles / 2, 1) : turn<1>(x, cos, sin, angles / 2, angles / 2);
}

KernelPointer make_rotary(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Rotary>();
  if (!op || !ir::is_float32_or_half(context.plan.values[context.step.inputs.front()].type.element))
    return nullptr;
  return std::make_unique<RotaryKernel>(context, *op);
}

}  // namespace tilefuse::cpu
