// The float32 sums that stay in registers while a product runs along k.
#if defined(TILEFUSE_SIMD_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_TILE_INL_H
#undef TILEFUSE_SIMD_TILE_INL_H
#else
#define TILEFUSE_SIMD_TILE_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/products/packed.h"
#include "backend/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

// The largest tile whose sums, one row of b and one broadcast of a fit in the registers:
//   AVX-512  6 x 64  24 + 4 + 1 of 32        NEON  6 x 16  24 + 4 + 1 of 32
//   AVX2     6 x 16  12 + 2 + 1 of 16        SSE2  2 x 16   8 + 4 + 2 of 16, with no fused multiply-add
inline constexpr int64_t kTileRows = HWY_ARCH_X86 && kLanes == 4 ? 2 : 6;
inline constexpr int64_t kTilePanels = kLanes == kPanel ? 4 : 1;

// Fewer panels leave room for more rows, which keep the multipliers busier. Each window takes a register for
// its address, so there are never more than eight.
constexpr int64_t window_rows(int64_t panels) { return panels < kTilePanels ? 8 : kTileRows; }

// Rows are shared out evenly, since a last band of one or two could not keep the multipliers busy.
struct EvenBands {
  HWY_INLINE EvenBands(int64_t rows, int64_t most)
      : count((rows + most - 1) / most),
        fewest(count > 0 ? rows / count : 0),
        taller(rows - fewest * count) {}

  HWY_INLINE int64_t height(int64_t index) const { return index < taller ? fewest + 1 : fewest; }
  // The bytes by which the prefetch address advances in each of a band's `turns` iterations, so that all
  // bands together fetch `bytes`. It is at most a cache line.
  HWY_INLINE int64_t fetch_step(int64_t bytes, int64_t turns) const {
    const int64_t all = std::max<int64_t>(count * turns, 1);
    return std::min<int64_t>(64, (bytes + all - 1) / all);
  }

  int64_t count;
  int64_t fewest;
  int64_t taller;
};

HWY_INLINE Vector leaky(Vector x, Vector slope) { return hn::MaskedMulOr(x, hn::Lt(x, splat(0)), x, slope); }

template <auto kFunction, int64_t kRows, int64_t kVectors>
HWY_INLINE void apply_to(Registers<Registers<Vector, kVectors>, kRows>& sums, float number) {
  const Vector operand = splat(number);
#pragma GCC unroll 16
  for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) sums[row][v] = kFunction(sums[row][v], operand);
  }
}

template <class Sums>
HWY_INLINE void rectify(const PostOps::Rectifier& rectifier, Sums& sums) {
  constexpr PostOps::Rectifier kNone;
  if (rectifier.slope != kNone.slope) apply_to<leaky>(sums, rectifier.slope);
  if (rectifier.floor != kNone.floor) apply_to<at_least>(sums, rectifier.floor);
  if (rectifier.ceiling != kNone.ceiling) apply_to<at_most>(sums, rectifier.ceiling);
}

// How a product takes the terms in each 32-bit word of its operands.
struct SingleTerms {
  static constexpr int64_t kPerWord = 1;

  static HWY_INLINE Vector weights(const float* row) { return read(row); }
  static HWY_INLINE Vector add(Vector sum, Vector x, Vector y) { return plus_product(sum, x, y); }
};

template <int64_t kRows, int64_t kPanels, class Terms = SingleTerms>
class Tile {
 public:
  static constexpr int64_t kVectors = kPanels * kPanelVectors;

  HWY_INLINE Tile() {
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums_[row][v] = splat(0);
    }
  }

  // Adds the product of one column of a and one row of b.
  HWY_INLINE void add(const float* a, int64_t a_stride, const float* b, int64_t b_stride) {
    Registers<Vector, kVectors> weights;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) weights[v] = Terms::weights(vector_at<float>(b, b_stride, v));
    add(a, a_stride, weights);
  }

  HWY_INLINE void add(const float* a, int64_t a_stride, const Registers<Vector, kVectors>& weights) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row) {
      const Vector factor = splat(a[row * a_stride]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums_[row][v] = Terms::add(sums_[row][v], factor, weights[v]);
    }
    keep_until_here(weights);
  }

  // The same for one vector of that row.
  HWY_INLINE void add(const float* a, int64_t a_stride, int64_t v, Vector weights) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row)
      sums_[row][v] = hn::MulAdd(splat(a[row * a_stride]), weights, sums_[row][v]);
  }

  // The same for one vector of one row of the tile.
  HWY_INLINE void add_at(int64_t row, int64_t v, Vector factors, Vector weights) {
    sums_[row][v] = plus_product(sums_[row][v], factors, weights);
  }

  HWY_INLINE void load(const float* c, int64_t c_stride) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row, c += c_stride) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums_[row][v] = read(c + v * kLanes);
    }
  }

  HWY_INLINE void add_rows(const float* c, int64_t c_stride) {
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row, c += c_stride) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums_[row][v] = hn::Add(read(c + v * kLanes), sums_[row][v]);
    }
  }

  HWY_INLINE void store(float* c, int64_t c_stride, bool accumulate) {
    if (accumulate) add_rows(c, c_stride);
#pragma GCC unroll 16
    for (int64_t row = 0; row < kRows; ++row, c += c_stride) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) write(sums_[row][v], c + v * kLanes);
    }
  }

  // The last store of the tile that starts at this row and panel of the product, and at c.
  HWY_INLINE void finish(const PostOps& post_ops, int64_t row, int64_t panel, float* c, int64_t c_stride) {
#pragma GCC unroll 1
    for (size_t i = 0; i < post_ops.addend_count; ++i) {
      const auto [data, row_stride] = post_ops.addends[i];
      add_rows(data + row * row_stride + panel * kPanel, row_stride);
    }
    if (post_ops.rectifier) rectify(*post_ops.rectifier, sums_);
    if (post_ops.to) {
      c = post_ops.to + row * post_ops.to_stride + panel * kPanel;
      c_stride = post_ops.to_stride;
    }
    store(c, c_stride, /*accumulate=*/false);
  }

 private:
  Registers<Registers<Vector, kVectors>, kRows> sums_;
};

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
