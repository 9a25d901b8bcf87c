// How a product is cut up, so that one part can travel while the next is computed.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/cpu/tiled_kernel.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {

// Slabs of a tensor along one axis. They follow from the shape alone, so ranks agree on them whatever their
// threads and caches.
class Chunks {
 public:
  Chunks() = default;
  // Cuts the tensor into `turns` chunks, or fewer if it is too small.
  Chunks(const ir::Extents& shape, int64_t turns);

  int64_t count() const { return count_; }
  // The elements of the largest.
  int64_t largest() const;
  ir::TensorView of(const ir::TensorView& whole, int64_t chunk) const;
  // The one that holds the element at this position in row-major order.
  int64_t holding(int64_t position) const;

 private:
  int64_t units() const { return ceil_div(shape_[axis_], unit_); }

  ir::Extents shape_;
  size_t axis_ = 0;
  int64_t unit_ = 1;
  int64_t count_ = 1;
};

// A kernel's tiles, by the first chunk of its result that needs them.
class TilesByChunk {
 public:
  // The kernel must be bound.
  void sort(const TiledKernel& kernel, const Chunks& chunks);
  std::span<const int64_t> tiles(size_t phase, int64_t chunk) const;

 private:
  struct Phase {
    std::vector<int64_t> tiles;
    std::vector<int64_t> starts;  // Of each chunk in `tiles`, and then the end.
  };

  std::array<Phase, Work::kPhases> phases_;
};

}  // namespace tilefuse::cpu
