// The product of float32 operands.
#if defined(TILEFUSE_SIMD_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_MULTIPLY_INL_H
#undef TILEFUSE_SIMD_MULTIPLY_INL_H
#else
#define TILEFUSE_SIMD_MULTIPLY_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

// Each turn of the inner loop takes this many values of k, and prefetches once for each panel.
inline constexpr int64_t kUnroll = 4;

struct Prefetch {
  const std::byte* next;
  int64_t panel_bytes;
  int64_t step;
};

// kRows rows from `row` on, and all the panels from `panel` on: kPanels at a time, then fewer.
template <int64_t kRows, int64_t kPanels = kTilePanels>
HWY_NOINLINE void multiply_rows(const Product& product, int64_t row, int64_t panel, Prefetch prefetch) {
  const int64_t a_stride = product.a_stride;
  const int64_t b_stride = product.b_stride;
  for (; panel + kPanels <= product.panels; panel += kPanels) {
    const float* a = product.a + row * a_stride;
    const float* b = product.b + panel * b_stride;
    const std::byte* next = prefetch.next + panel * prefetch.panel_bytes;
    float* c = product.c + row * product.c_stride + panel * kPanel;

    bool accumulate = product.accumulate;
    int64_t remaining = product.depth;
    do {  // Once even for no depth, to clear c.
      Tile<kRows, kPanels> tile;
      int64_t count = std::min(remaining, kSumLength);
      remaining -= count;
      for (; count >= kUnroll; count -= kUnroll, a += kUnroll, b += kUnroll * kPanel) {
        for (int64_t p = 0; p < kPanels; ++p)
          __builtin_prefetch(next + p * prefetch.panel_bytes, 0, /*to the L2 cache*/ 2);
        next += prefetch.step;
#pragma GCC unroll 4
        for (int64_t k = 0; k < kUnroll; ++k) tile.add(a + k, a_stride, b + k * kPanel, b_stride);
      }
#pragma GCC unroll 1
      for (int64_t k = 0; k < count; ++k) tile.add(a + k, a_stride, b + k * kPanel, b_stride);
      tile.store(c, product.c_stride, accumulate);
      accumulate = true;
    } while (remaining > 0);
  }
  if constexpr (kPanels > 1) {
    if (panel < product.panels) multiply_rows<kRows, kPanels / 2>(product, row, panel, prefetch);
  }
}

template <size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_rows<kRowsLessOne + 1>...};
}

inline void multiply(const Product& product) {
  constexpr auto kByRowCount = by_row_count(std::make_index_sequence<kTileRows>());
  if (product.rows == 0) return;
  // Rows are shared out evenly, since a last tile of one or two could not keep the multipliers busy.
  const int64_t tiles = (product.rows + kTileRows - 1) / kTileRows;
  const int64_t fewest = product.rows / tiles;
  const int64_t taller_tiles = product.rows % tiles;
  // Each tile fetches its share of the next b, at most a cache line a turn.
  constexpr int64_t kLineBytes = 64;
  Prefetch prefetch{reinterpret_cast<const std::byte*>(product.b), 0, 0};
  if (const int64_t turns = tiles * (product.depth / kUnroll); product.next_bytes > 0 && turns > 0) {
    prefetch = {product.next.data, product.next.panel_bytes,
                std::min(kLineBytes, (product.next_bytes + turns - 1) / turns)};
  }

  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    const int64_t rows = tile < taller_tiles ? fewest + 1 : fewest;
    kByRowCount[rows - 1](product, row, 0, prefetch);
    row += rows;
    prefetch.next += product.depth / kUnroll * prefetch.step;
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
