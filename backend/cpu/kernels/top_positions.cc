// The best few of each row of floats, in one pass that keeps them in a heap.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/selection.h"

namespace tilefuse::cpu {
namespace {

bool is_below(float a, float b) { return !(a >= b) && !std::isnan(a); }

template <bool kLargest>
void find_best(std::span<const float> row, std::span<int64_t> best) {
  const auto beats = [](float a, float b) { return kLargest ? is_below(b, a) : is_below(a, b); };
  const auto precedes = [&](int64_t a, int64_t b) {
    return a < b ? !beats(row[b], row[a]) : beats(row[a], row[b]);
  };
  std::iota(best.begin(), best.end(), 0);
  std::ranges::make_heap(best, precedes);
  float worst = row[best.front()];
  for (int64_t i = std::ssize(best); i < std::ssize(row); ++i) {
    if (!beats(row[i], worst)) continue;
    std::ranges::pop_heap(best, precedes);
    best.back() = i;
    std::ranges::push_heap(best, precedes);
    worst = row[best.front()];
  }
  std::ranges::sort(best, precedes);
}

class TopPositionsKernel final : public TiledKernel {
 public:
  TopPositionsKernel(const KernelContext& context, bool largest)
      : TiledKernel(context), find_(largest ? find_best<true> : find_best<false>) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const std::span row(tile.scratch, cell.columns.size);
    const std::span best(reinterpret_cast<int64_t*>(tile.scratch + padded(cell.columns.size)), count_);
    const Matrix input = matrix_at(views_[1], cell);
    const Matrix output = matrix_at(views_[0], cell);
    for (int64_t i = 0; i < cell.rows.size; ++i) {
      simd().load(input.at(i, 0), 1, cell.columns.size, row.data(), 0);
      find_(row, best);
      auto* to = reinterpret_cast<int64_t*>(output.at(i, 0).data);
      for (int64_t k = 0; k < count_; ++k) to[k * output.column_stride] = best[k];
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    views_ = {tensors.output(), tensors.inputs[0]};
    const int64_t length = views_[1].shape.back();
    count_ = std::exchange(views_[0].shape.back(), length);  // Only views of one shape can be coalesced.
    ir::coalesce_axes(views_, 1, 2);
    grid_ = Grid::for_streaming(views_[1].shape, /*keep_rows_whole=*/true);
    return {.tiles = {grid_.count()}, .scratch_floats = padded(length) + padded(2 * count_)};
  }

  void (*find_)(std::span<const float> row, std::span<int64_t> best);
  std::array<ir::TensorView, 2> views_;  // The output and the input.
  int64_t count_ = 0;
  Grid grid_;
};

}  // namespace

KernelPointer make_top_positions(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::TopPositions>();
  if (!op || !ir::is_float32_or_half(context.plan.values[context.step.inputs[0]].type.element))
    return nullptr;
  return std::make_unique<TopPositionsKernel>(context, op->largest);
}

}  // namespace tilefuse::cpu
