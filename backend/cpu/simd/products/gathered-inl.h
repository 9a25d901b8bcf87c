// Products whose rows are the windows of a convolution, which are read where they lie.
#if defined(TILEFUSE_SIMD_GATHERED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_GATHERED_INL_H
#undef TILEFUSE_SIMD_GATHERED_INL_H
#else
#define TILEFUSE_SIMD_GATHERED_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/products/float_loops.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::gathered {

// Each turn of the inner loop takes this many terms, and prefetches once for each panel.
inline constexpr int64_t kTurn = 4;

// Some of a product's rows, and their share of the weights to fetch: `step` floats further at each turn.
struct Band {
  int64_t row;
  const float* next;
  int64_t step;
};

template <int64_t kRows>
using Starts = Registers<const float*, kRows>;

template <int64_t kRows>
HWY_INLINE Starts<kRows> windows_of(const GatheredProduct& product, int64_t first) {
  Starts<kRows> windows;
#pragma GCC unroll 8
  for (int64_t row = 0; row < kRows; ++row) windows[row] = product.a + product.rows[first + row];
  return windows;
}

template <int64_t kRows, int64_t kPanels>
HWY_INLINE void add_term(Tile<kRows, kPanels>& tile, const Starts<kRows>& windows, int64_t k, const float* b,
                         int64_t b_stride) {
  constexpr int64_t kVectors = kPanels * kPanelVectors;
  Registers<Vector, kVectors> weights;
#pragma GCC unroll 4
  for (int64_t v = 0; v < kVectors; ++v) weights[v] = read(vector_at<float>(b, b_stride, v));
#pragma GCC unroll 8
  for (int64_t row = 0; row < kRows; ++row) {
    const Vector factor = splat(windows[row][k]);
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) tile.add_at(row, v, factor, weights[v]);
  }
  keep_until_here(weights);
}

// All of a product's panels, kPanels at a time.
template <int64_t kRows, int64_t kPanels>
HWY_NOINLINE void multiply_band(const GatheredProduct& product, const Band& band) {
  const Starts<kRows> windows = windows_of<kRows>(product, band.row);
  const int64_t b_stride = product.b_stride;
  const PostOps& post_ops = product.post_ops;
  for (const UpcomingRows& upcoming : product.upcoming) upcoming.fetch(band.row, kRows);
  for (int64_t panel = 0; panel < product.panels; panel += kPanels) {
    const float* next = band.next + panel * b_stride;
    Tile<kRows, kPanels> tile;
    for (const Segment& segment : product.segments) {
      const float* b = product.b + panel * b_stride + segment.b_offset;
      const int64_t end = segment.a_offset + segment.depth;
      int64_t k = segment.a_offset;
      for (; k + kTurn <= end; k += kTurn, b += kTurn * kPanel, next += band.step) {
        for (int64_t p = 0; p < kPanels; ++p)
          __builtin_prefetch(next + p * b_stride, 0, /*to the L2 cache*/ 2);
#pragma GCC unroll 4
        for (int64_t i = 0; i < kTurn; ++i) add_term(tile, windows, k + i, b + i * kPanel, b_stride);
      }
#pragma GCC unroll 1
      for (; k < end; ++k, b += kPanel) add_term(tile, windows, k, b, b_stride);
    }
    float* c = product.c + band.row * product.c_stride + panel * kPanel;
    if (product.accumulate) tile.add_rows(c, product.c_stride);
    tile.finish(post_ops, band.row, panel, c, product.c_stride);
  }
}

template <int64_t kPanels, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_band<kRowsLessOne + 1, kPanels>...};
}

template <int64_t kPanels = kTilePanels>
void multiply(const GatheredProduct& product) {
  if constexpr (kPanels > 1) {
    if (product.panels < kPanels) return multiply<kPanels - 1>(product);
  }
  static constexpr auto kByRowCount = by_row_count<kPanels>(std::make_index_sequence<window_rows(kPanels)>());
  const EvenBands bands(std::ssize(product.rows), window_rows(kPanels));
  int64_t turns = 0;
  for (const Segment& segment : product.segments) turns += segment.depth / kTurn;
  const int64_t step = bands.fetch_step(product.next_floats * kFloatBytes, turns);

  Band band{0, product.next, (step + kFloatBytes - 1) / kFloatBytes};
  for (int64_t index = 0; index < bands.count;
       band.row += bands.height(index++), band.next += turns * band.step)
    kByRowCount[bands.height(index) - 1](product, band);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::gathered
HWY_AFTER_NAMESPACE();

#endif
