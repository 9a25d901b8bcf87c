// The product of operands in floating point, summed in float32.
#if defined(TILEFUSE_SIMD_DENSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_DENSE_INL_H
#undef TILEFUSE_SIMD_DENSE_INL_H
#else
#define TILEFUSE_SIMD_DENSE_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/products/float_loops.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::dense {

// Each turn of the inner loop takes this many words, and prefetches once for each panel.
inline constexpr int64_t kUnroll = 4;

struct Prefetch {
  const std::byte* next;
  int64_t panel_bytes;
  int64_t step;
};

template <int64_t kRows>
HWY_INLINE void prefetch_rows(const float* rows, int64_t stride, int64_t count) {
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t k = 0; k < count; k += kPanel)
      __builtin_prefetch(rows + row * stride + k, 0, /*to the L2 cache*/ 2);
  }
}

// kRows rows from `row` on, and all the panels from `panel` on: kPanels at a time, then fewer.
template <class Terms, int64_t kRows, int64_t kPanels>
HWY_NOINLINE void multiply_rows(const Product& product, int64_t row, int64_t panel,
                                const Prefetch& prefetch) {
  const int64_t a_stride = product.a_stride;
  const int64_t b_stride = product.b_stride;
  const auto [first_next, next_stride, next_step] = prefetch;
  for (; panel + kPanels <= product.panels; panel += kPanels) {
    const float* a = product.a + row * a_stride;
    const float* b = product.b + panel * b_stride;
    const std::byte* next = first_next + panel * next_stride;
    float* c = product.c + row * product.c_stride + panel * kPanel;

    bool accumulate = product.accumulate;
    int64_t remaining = product.depth;
    do {  // Once even for no depth, to clear c.
      Tile<kRows, kPanels, Terms> tile;
      int64_t count = std::min(remaining, kSumLength / Terms::kPerWord);
      remaining -= count;
      if (product.fetches_a && panel == 0) prefetch_rows<kRows>(a + kRows * a_stride, a_stride, count);
      if (const PostOps& post_ops = product.post_ops; remaining == 0 && post_ops.to)
        prefetch_rows<kRows>(post_ops.to + row * post_ops.to_stride + panel * kPanel, post_ops.to_stride,
                             kPanels * kPanel);
      for (; count >= kUnroll; count -= kUnroll, a += kUnroll, b += kUnroll * kPanel) {
        for (int64_t p = 0; p < kPanels; ++p)
          __builtin_prefetch(next + p * next_stride, 0, /*to the L2 cache*/ 2);
        next += next_step;
#pragma GCC unroll 4
        for (int64_t k = 0; k < kUnroll; ++k) tile.add(a + k, a_stride, b + k * kPanel, b_stride);
      }
#pragma GCC unroll 1
      for (int64_t k = 0; k < count; ++k) tile.add(a + k, a_stride, b + k * kPanel, b_stride);
      if (remaining > 0) {
        tile.store(c, product.c_stride, accumulate);
      } else {
        if (accumulate) tile.add_rows(c, product.c_stride);
        tile.finish(product.post_ops, row, panel, c, product.c_stride);
      }
      accumulate = true;
    } while (remaining > 0);
  }
  if constexpr (kPanels > 1) {
    if (panel < product.panels) multiply_rows<Terms, kRows, kPanels / 2>(product, row, panel, prefetch);
  }
}

// One panel of one or two rows has too few sums to hide a multiply-add's latency on AVX2.
constexpr int64_t panels_for(int64_t rows) { return rows <= 2 && kLanes == 8 ? 2 : kTilePanels; }

template <class Terms, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_rows<Terms, kRowsLessOne + 1, panels_for(kRowsLessOne + 1)>...};
}

template <class Terms>
void multiply(const Product& product) {
  static constexpr auto kByRowCount = by_row_count<Terms>(std::make_index_sequence<kTileRows>());
  const EvenBands bands(product.rows, kTileRows);
  const int64_t turns = product.depth / kUnroll;
  Prefetch prefetch{reinterpret_cast<const std::byte*>(product.b), 0, 0};
  if (product.next_bytes > 0)
    prefetch = {product.next.data, product.next.panel_bytes, bands.fetch_step(product.next_bytes, turns)};
  for (int64_t index = 0, row = 0; index < bands.count; row += bands.height(index++)) {
    kByRowCount[bands.height(index) - 1](product, row, 0, prefetch);
    prefetch.next += turns * prefetch.step;
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::dense
HWY_AFTER_NAMESPACE();

#endif
