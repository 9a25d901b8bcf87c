#include "backend/cpu/collectives/chunks.h"

#include <numeric>

namespace tilefuse::cpu {

// Columns come first, since each chunk then reads weights of its own. The other choice is the outermost
// axis. Along these two, and no others, a tile's first element is also its lowest.
Chunks::Chunks(const ir::Extents& shape, int64_t turns) : shape_(shape) {
  if (turns <= 1 || shape.product() == 0) return;
  constexpr int64_t kTileColumns = 64;
  const size_t last = shape.size() - 1;
  while (axis_ < last && shape[axis_] == 1) ++axis_;
  const bool is_wide = shape[last] >= turns * kTileColumns;
  if (is_wide || shape[last] >= shape[axis_]) {
    axis_ = last;
    unit_ = is_wide ? kTileColumns : kPanel;
  }
  count_ = std::min(turns, units());
}

int64_t Chunks::largest() const {
  if (count_ == 1) return shape_.product();
  return shape_.product() / shape_[axis_] * ceil_div(units(), count_) * unit_;
}

ir::TensorView Chunks::of(const ir::TensorView& whole, int64_t chunk) const {
  if (count_ == 1) return whole;
  const Range share = Range{0, units()}.share(chunk, count_);
  const int64_t begin = share.begin * unit_;
  return whole.narrowed(axis_, begin, std::min(share.size * unit_, shape_[axis_] - begin));
}

int64_t Chunks::holding(int64_t position) const {
  if (count_ == 1) return 0;
  const int64_t unit = ir::index_at(shape_, position)[axis_] / unit_;
  return ((unit + 1) * count_ - 1) / units();  // The inverse of Range::share.
}

void TilesByChunk::sort(const TiledKernel& kernel, const Chunks& chunks) {
  for (size_t phase = 0; phase < Work::kPhases; ++phase) {
    auto& [tiles, starts] = phases_[phase];
    const auto chunk_of = [&](int64_t tile) { return chunks.holding(kernel.first_element(phase, tile)); };
    tiles.resize(kernel.work().tiles[phase]);
    starts.assign(chunks.count() + 1, 0);
    // A counting sort, which keeps the kernel's order within a chunk.
    for (int64_t tile = 0; tile < std::ssize(tiles); ++tile) ++starts[chunk_of(tile)];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t tile = std::ssize(tiles); tile-- > 0;) tiles[--starts[chunk_of(tile)]] = tile;
  }
}

std::span<const int64_t> TilesByChunk::tiles(size_t phase, int64_t chunk) const {
  const auto& [tiles, starts] = phases_[phase];
  return {tiles.begin() + starts[chunk], tiles.begin() + starts[chunk + 1]};
}

}  // namespace tilefuse::cpu
