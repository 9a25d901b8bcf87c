// Float products with a chunk of a paged cache, which is read where it lies.
#if defined(TILEFUSE_SIMD_CACHED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CACHED_INL_H
#undef TILEFUSE_SIMD_CACHED_INL_H
#else
#define TILEFUSE_SIMD_CACHED_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/codecs-inl.h"
#include "backend/cpu/simd/products/chunk-inl.h"
#include "backend/cpu/simd/products/float_loops.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::cached {

template <class T, int64_t kPanels>
HWY_INLINE Vector widened(const Registers<const T*, kPanels>& panels, int64_t v) {
  return Native<T>::widen(panels[v / kPanelVectors] + v % kPanelVectors * kLanes);
}

// Whichever are fewer stay in registers beside the sums: the vectors of b, or the values of a.
template <class T, int64_t kRows, int64_t kPanels>
HWY_INLINE void add_term(Tile<kRows, kPanels>& tile, const float* a, int64_t a_stride,
                         const Registers<const T*, kPanels>& b) {
  constexpr int64_t kVectors = kPanels * kPanelVectors;
  Registers<Vector, std::min(kRows, kVectors)> held;
  if constexpr (kVectors <= kRows) {
#pragma GCC unroll 16
    for (int64_t v = 0; v < kVectors; ++v) held[v] = widened(b, v);
    tile.add(a, a_stride, held);
  } else {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) held[row] = splat(a[row * a_stride]);
#pragma GCC unroll 16
    for (int64_t v = 0; v < kVectors; ++v) {
      const Vector column = pinned(widened(b, v));
#pragma GCC unroll 8
      for (int64_t row = 0; row < kRows; ++row) tile.add_at(row, v, held[row], column);
    }
    keep_until_here(held);
  }
}

template <class T>
struct Keys {
  template <int64_t kRows, int64_t kPanels = panels_for(kRows)>
  static void multiply(const CachedProduct<FloatRows>& product, int64_t row, int64_t done) {
    const CachedChunk& chunk = product.b;
    const int64_t a_stride = product.a.stride;
    const int64_t b_stride = chunk.row_stride;
    const int64_t length = chunk.length;
    const int64_t first = product.first / kPanel;
    int64_t panel = first + done;
    for (; (panel + kPanels - 1) * kPanel < product.end; panel += kPanels) {
      Registers<const T*, kPanels> keys;
      Registers<const T*, kPanels> upcoming;
      for (int64_t p = 0; p < kPanels; ++p) {
        keys[p] = panel_at<T>(chunk.panels, panel + p);
        upcoming[p] = panel_at<T>(chunk.upcoming, panel + p);
      }
      Tile<kRows, kPanels> tile;
      const float* a = product.a.data + row * a_stride;
#pragma GCC unroll 1
      for (int64_t k = 0, offset = 0; k < length; ++k, offset += b_stride) {
        Registers<const T*, kPanels> b;
#pragma GCC unroll 4
        for (int64_t p = 0; p < kPanels; ++p) {
          __builtin_prefetch(upcoming[p] + k * kPanel, 0, /*to the L2 cache*/ 2);
          b[p] = keys[p] + offset;
        }
        add_term(tile, a + k, a_stride, b);
      }
      tile.store(product.c + row * product.c_stride + panel * kPanel, product.c_stride, /*accumulate=*/false);
    }
    if constexpr (kPanels > 1) multiply<kRows, 1>(product, row, panel - first);
  }
};

template <class T>
struct Values {
  template <int64_t kRows, int64_t kPanels = panels_for(kRows)>
  static void multiply(const CachedProduct<FloatRows>& product, int64_t row, int64_t column) {
    const CachedChunk& chunk = product.b;
    const int64_t a_stride = product.a.stride;
    const int64_t b_stride = chunk.row_stride;
    for (; column + kPanels * kPanel <= chunk.length; column += kPanels * kPanel) {
      float* c = product.c + row * product.c_stride + column;
      Tile<kRows, kPanels> tile;
      tile.load(c, product.c_stride);
      const float* a = product.a.data + row * a_stride + product.first;
      for (int64_t position = product.first; position < product.end;) {
        const int64_t panel = position / kPanel;
        const T* b = panel_at<T>(chunk.panels, panel) + position % kPanel * b_stride + column;
        const ptrdiff_t ahead = chunk.upcoming[panel] - chunk.panels[panel];
        const int64_t count = std::min((panel + 1) * kPanel, product.end) - position;
#pragma GCC unroll 1
        for (const float* end = a + count; a < end; ++a, b += b_stride) {
          const std::byte* upcoming = reinterpret_cast<const std::byte*>(b) + ahead;
          for (size_t byte = 0; byte < kPanels * kPanel * sizeof(T); byte += 64)
            __builtin_prefetch(upcoming + byte, 0, /*to the L2 cache*/ 2);
          Registers<const T*, kPanels> panels;
          for (int64_t p = 0; p < kPanels; ++p) panels[p] = b + p * kPanel;
          add_term(tile, a, a_stride, panels);
        }
        position += count;
      }
      tile.store(c, product.c_stride, /*accumulate=*/false);
    }
    if constexpr (kPanels > 1) multiply<kRows, 1>(product, row, column);
  }
};

template <template <class> class Loop>
void multiply(const CachedProduct<FloatRows>& product) {
  if (product.b.type == ElementType::kFloat16) return multiply_in_bands<Loop<hwy::float16_t>>(product, 0);
  multiply_in_bands<Loop<float>>(product, 0);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::cached
HWY_AFTER_NAMESPACE();

#endif
