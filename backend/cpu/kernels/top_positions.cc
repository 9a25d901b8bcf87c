// The best few of each row of floats, in one pass. Whatever beats the worst of the best so far is set aside,
// and those are thinned out whenever they fill their room.
#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/selection.h"
#include "support/error.h"

namespace tilefuse::cpu {
namespace {

constexpr int64_t kLongestRow = int64_t{1} << 32;

// Sorts as the op does, best first: by value in its high half, and by position in its low one.
using Key = uint64_t;

// It rises with the value. Both zeros are equal, and NaN is above all.
uint32_t rank_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);
  return std::isnan(value) ? UINT32_MAX : bits ^ (bits >> 31 != 0 ? UINT32_MAX : 1U << 31);
}

int64_t room_for(int64_t count) { return 2 * count + 8; }

// Leaves the keys of the best `count` at the start.
template <bool kLargest>
void find_best(std::span<const float> row, int64_t count, Key* keys) {
  const auto key_at = [&](int64_t i) {
    return Key{kLargest ? ~rank_of(row[i]) : rank_of(row[i])} << 32 | static_cast<Key>(i);
  };
  if (count == 1) {
    Key best = key_at(0);
    for (int64_t i = 1; i < std::ssize(row); ++i) best = std::min(best, key_at(i));
    *keys = best;
    return;
  }
  Key* end = keys;
  float worst = NAN;  // Which turns nothing away.
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    if (kLargest ? row[i] <= worst : row[i] >= worst) continue;
    *end++ = key_at(i);
    if (end - keys < room_for(count)) continue;
    std::nth_element(keys, keys + count - 1, std::exchange(end, keys + count));
    worst = row[keys[count - 1] % kLongestRow];
  }
  std::nth_element(keys, keys + count - 1, end);
  std::sort(keys, keys + count);
}

class TopPositionsKernel final : public TiledKernel {
 public:
  TopPositionsKernel(const KernelContext& context, bool largest)
      : TiledKernel(context), find_(largest ? find_best<true> : find_best<false>) {}

  void run(const Tile& tile) const override {
    const Grid::Cell cell = grid_[tile.index];
    const int64_t length = cell.columns.size;
    auto* keys = reinterpret_cast<Key*>(tile.scratch + grid_.rows.piece * padded(length));
    Matrix input = matrix_at(views_[1], cell);
    const Matrix output = matrix_at(views_[0], cell);
    if (!input.has_float_rows()) {
      simd().load(input, cell.rows.size, length, tile.scratch, padded(length));
      input = Matrix::of_floats(tile.scratch, padded(length));
    }
    for (int64_t i = 0; i < cell.rows.size; ++i) {
      find_({input.at(i, 0).floats(), static_cast<size_t>(length)}, count_, keys);
      auto* to = reinterpret_cast<int64_t*>(output.at(i, 0).data);
      for (int64_t k = 0; k < count_; ++k)
        to[k * output.column_stride] = static_cast<int64_t>(keys[k] % kLongestRow);
    }
  }

 private:
  Work divide(const ir::Evaluation& tensors) override {
    views_ = {tensors.output(), tensors.inputs[0]};
    const int64_t length = views_[1].shape.back();
    if (length > kLongestRow)
      fail(ErrorKind::kUnsupported, "it can choose among at most {} elements", kLongestRow);
    count_ = std::exchange(views_[0].shape.back(), length);  // Only views of one shape can be coalesced.
    ir::coalesce_axes(views_, 1, 2);
    grid_ = Grid::for_streaming(views_[1].shape, /*keep_rows_whole=*/true);
    return {.tiles = {grid_.count()},
            .scratch_floats = grid_.rows.piece * padded(length) + 2 * room_for(count_)};
  }

  void (*find_)(std::span<const float> row, int64_t count, Key* keys);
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
