// A part of a paged cache, as the inner loops read it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/simd/vector_loops.h"

namespace tilefuse::cpu {

// The keys or the values of consecutive positions, in panels of kPanel positions that may lie anywhere. A
// panel of keys is [length, kPanel], and one of values is [kPanel, length].
struct CachedChunk {
  static constexpr int64_t kPanels = 16;
  static constexpr int64_t kPositions = kPanels * kPanel;
  static constexpr int64_t kGroup = 4;  // The panels that are read at a time.
  using Panels = std::array<const std::byte*, kPanels>;

  ElementType type;    // float32, float16 or int8.
  int64_t length;      // For values, a multiple of kPanel.
  int64_t row_stride;  // In elements.
  Panels panels;
  // For each panel that is read, as many bytes are fetched from here into the cache.
  Panels upcoming;
};

// The bits of c do not depend on how the work is divided.
template <class Rows>
struct CachedProduct {
  int64_t rows;
  Rows a;
  const CachedChunk& b;
  int64_t first;  // The positions of b that take part.
  int64_t end;
  float* c;
  int64_t c_stride;
};

}  // namespace tilefuse::cpu
