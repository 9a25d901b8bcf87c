// Products with a block of a paged cache, which is read where it lies.
#if defined(TILEFUSE_SIMD_CACHED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CACHED_INL_H
#undef TILEFUSE_SIMD_CACHED_INL_H
#else
#define TILEFUSE_SIMD_CACHED_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/codecs-inl.h"
#include "backend/cpu/simd/products/float_loops.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::cached {

// Few rows take several panels at a time, or their sums would wait for each other.
template <class T, int64_t kRows, int64_t kPanels = (2 * kRows <= kTileRows * kTilePanels ? 2 : 1)>
void multiply_rows(const CachedProduct& product, int64_t row, int64_t panel) {
  const int64_t a_stride = product.a_stride;
  const int64_t b_stride = product.b.row_stride;
  const ptrdiff_t ahead = row == 0 ? product.next - product.b.data : 0;
  for (; panel + kPanels <= product.panels; panel += kPanels) {
    const float* a = product.a + row * a_stride;
    const T* b = reinterpret_cast<const T*>(product.b.data) + panel * kPanel;
    float* c = product.c + row * product.c_stride + panel * kPanel;
    Tile<kRows, kPanels> tile;
    if (product.continues) tile.load(c, product.c_stride);
#pragma GCC unroll 2
    for (const float* end = a + product.depth; a < end; ++a, b += b_stride) {
      for (size_t byte = 0; byte < kPanels * kPanel * sizeof(T); byte += 64)
        __builtin_prefetch(reinterpret_cast<const std::byte*>(b) + ahead + byte, 0, /*to the L2 cache*/ 2);
      Registers<Vector, kPanels * kPanelVectors> weights;
#pragma GCC unroll 8
      for (int64_t v = 0; v < kPanels * kPanelVectors; ++v) weights[v] = Native<T>::widen(b + v * kLanes);
      tile.add(a, a_stride, weights);
    }
    tile.store(c, product.c_stride, /*accumulate=*/false);
  }
  if constexpr (kPanels > 1) multiply_rows<T, kRows, 1>(product, row, panel);
}

template <class T, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_rows<T, kRowsLessOne + 1>...};
}

template <class T>
void multiply_as(const CachedProduct& product) {
  static constexpr auto kByRowCount = by_row_count<T>(std::make_index_sequence<kTileRows>());
  for (int64_t row = 0; row < product.rows; row += kTileRows)
    kByRowCount[std::min(kTileRows, product.rows - row) - 1](product, row, 0);
}

inline void multiply(const CachedProduct& product) {
  product.b.type == ElementType::kFloat16 ? multiply_as<hwy::float16_t>(product)
                                          : multiply_as<float>(product);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::cached
HWY_AFTER_NAMESPACE();

#endif
