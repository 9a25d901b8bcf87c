// A convolution's K, which runs over the taps and within each over the channels, cut into blocks that are
// summed in registers. The op and the image's size decide where blocks end, so tiles never change the bits.
#pragma once

#include <span>
#include <vector>

#include "backend/cpu/conv/patch.h"

namespace tilefuse::cpu {

class DepthBlocks {
 public:
  struct Block {
    Range segments;
    Range rows;     // Of the weight, from the first that it reads to the last.
    int64_t depth;  // The number that it reads.
  };
  // The blocks for the outputs in one zone along each axis: see WindowAxis.
  struct Zone {
    Box places;
    Pixel residue;
    Range blocks;
  };

  // For a patch that is laid out, and taps that each have `tap_depth` terms.
  void list(const ByAxis<WindowAxis>& axes, const Patch& patch, int64_t tap_depth, int64_t most_depth);

  std::span<const Zone> zones() const { return zones_; }
  std::span<const Block> blocks_of(const Zone& zone) const {
    return std::span(blocks_).subspan(zone.blocks.begin, zone.blocks.size);
  }
  std::span<const Segment> segments_of(const Block& block) const {
    return std::span(segments_).subspan(block.segments.begin, block.segments.size);
  }
  int64_t most_rows() const;
  bool has_several_in_a_zone() const { return blocks_.size() > zones_.size(); }

 private:
  void start_block();
  void append(int64_t patch_offset, Range rows, int64_t block_depth);

  std::vector<Zone> zones_;
  std::vector<Block> blocks_;
  std::vector<Segment> segments_;
};

}  // namespace tilefuse::cpu
