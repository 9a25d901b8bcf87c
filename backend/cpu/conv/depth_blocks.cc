#include "backend/cpu/conv/depth_blocks.h"

#include <algorithm>

namespace tilefuse::cpu {

void DepthBlocks::list(const ByAxis<WindowAxis>& axes, const Patch& patch, int64_t tap_depth,
                       int64_t most_depth) {
  ir::Extents zone_counts;
  ir::Extents window;
  for (const WindowAxis& axis : axes) {
    zone_counts.push_back(std::ssize(axis.zones()));
    window.push_back(std::ssize(axis.taps()));
  }
  zones_.clear();
  blocks_.clear();
  segments_.clear();
  ir::for_each_index(zone_counts, [&](const ir::Extents& index) {
    const auto for_each_tap = [&](const auto& visit) {
      int64_t row = 0;
      ir::for_each_index(window, [&](const ir::Extents& tap) {
        bool belongs = true;
        for (size_t axis = 0; axis < kPixelAxes; ++axis)
          belongs &= axes[axis].sums(axes[axis].zones()[index[axis]], tap[axis]);
        if (belongs) visit(tap, Range{row, tap_depth});
        row += tap_depth;
      });
    };
    int64_t depth = 0;
    for_each_tap([&](const ir::Extents& /*tap*/, Range rows) { depth += rows.size; });
    const int64_t block_depth = Partition::even(depth, most_depth, kPanel).piece;
    const int64_t first = std::ssize(blocks_);
    start_block();  // Even with no taps, the sums must be cleared.
    for_each_tap(
        [&](const ir::Extents& tap, Range rows) { append(patch.offset_of_tap(tap), rows, block_depth); });
    Zone& zone = zones_.emplace_back(Zone{.blocks = {first, std::ssize(blocks_) - first}});
    for (size_t axis = 0; axis < kPixelAxes; ++axis) {
      zone.places[axis] = axes[axis].zones()[index[axis]].places;
      zone.residue[axis] = axes[axis].zones()[index[axis]].residue;
    }
  });
}

int64_t DepthBlocks::most_rows() const {
  return std::ranges::max(blocks_, {}, [](const Block& block) { return block.rows.size; }).rows.size;
}

void DepthBlocks::start_block() { blocks_.push_back({.segments = {std::ssize(segments_), 0}}); }

// Adds terms to the last block, and to new ones once that is full. Taps that follow each other in the patch
// share a segment.
void DepthBlocks::append(int64_t patch_offset, Range rows, int64_t block_depth) {
  while (rows.size > 0) {
    if (blocks_.back().depth == block_depth) start_block();
    Block& block = blocks_.back();
    if (block.depth == 0) block.rows.begin = rows.begin;
    const int64_t row = rows.begin - block.rows.begin;
    const bool continues = block.depth > 0 && row == block.rows.size &&
                           segments_.back().a_offset + segments_.back().depth == patch_offset;
    if (!continues) {
      segments_.push_back({patch_offset, row * kPanel, 0});
      ++block.segments.size;
    }
    const int64_t taken = std::min(rows.size, block_depth - block.depth);
    segments_.back().depth += taken;
    block.depth += taken;
    block.rows.size = row + taken;
    patch_offset += taken;
    rows = {rows.begin + taken, rows.size - taken};
  }
}

}  // namespace tilefuse::cpu
