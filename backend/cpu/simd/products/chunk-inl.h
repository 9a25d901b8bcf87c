// How both the float and the integer products go through a chunk of a paged cache.
#if defined(TILEFUSE_SIMD_CHUNK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CHUNK_INL_H
#undef TILEFUSE_SIMD_CHUNK_INL_H
#else
#define TILEFUSE_SIMD_CHUNK_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/products/cached_chunk.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::cached {

// Few rows take several panels at a time, or their sums would wait for each other.
constexpr int64_t panels_for(int64_t rows) {
  return std::min<int64_t>(std::bit_floor(static_cast<uint64_t>(kTileRows * kTilePanels / rows)),
                           CachedChunk::kGroup);
}

template <class T>
HWY_INLINE const T* panel_at(const CachedChunk::Panels& panels, int64_t panel) {
  return reinterpret_cast<const T*>(panels[panel]);
}

template <class Loop, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{Loop::template multiply<kRowsLessOne + 1>...};
}

// Calls `Loop::multiply<rows>(part, first row, argument)` for each band of rows and each group of panels,
// which stays in L1 while all the rows and columns pass by.
template <class Loop, class Product>
void multiply_in_bands(const Product& product, auto argument) {
  static constexpr auto kByRowCount = by_row_count<Loop>(std::make_index_sequence<kTileRows>());
  constexpr int64_t kPositions = CachedChunk::kGroup * kPanel;
  const EvenBands bands(product.rows, kTileRows);
  for (Product part = product; part.first < product.end; part.first = part.end) {
    part.end = std::min(product.end, (part.first / kPositions + 1) * kPositions);
    for (int64_t index = 0, row = 0; index < bands.count; row += bands.height(index++))
      kByRowCount[bands.height(index) - 1](part, row, argument);
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::cached
HWY_AFTER_NAMESPACE();

#endif
