// Turns quantized weights into dense halves, for a product with so many rows that cuBLASLt repays the pass.
#pragma once

#include "backend/cuda/kernels/entry.h"
#include "backend/cuda/kernels/products/codecs.h"

namespace tilefuse::cuda {

struct Unpacking {
  static constexpr int kWarpRecords = 4;
  static constexpr int kBlockRecords = kWarpRecords * kMostThreads / kWarp;

  Packed source;
  Packed target;

  HOST_DEVICE int blocks_per_line() const { return (source.records + kBlockRecords - 1) / kBlockRecords; }
};

template <class A>
struct Unpack : Unpacking {
  static constexpr int kResidentBlocks = 3;

  HOST_DEVICE void operator()(const Thread& thread) const {
    using enum ElementType;
    Fragment<A>::fill_table(source, thread);
    sync_block();
    if (source.scales.type == kBfloat16) return run<kBfloat16>(thread);
    source.scales.type == kFloat16 ? run<kFloat16>(thread) : run<kFloat32>(thread);
  }

 private:
  using Half = A::Half;

  template <ElementType kScales>
  HOST_DEVICE void run(const Thread& thread) const {
    const int lane = thread.lane();
    const int64_t line = static_cast<int>(thread.block) / blocks_per_line();
    const int first =
        static_cast<int>(thread.block) % blocks_per_line() * kBlockRecords + thread.warp() * kWarpRecords;
    Fragment<A> fragments[kWarpRecords];
    UNROLL for (int i = 0; i < kWarpRecords; ++i) {
      const int64_t k = int64_t{smaller(first + i, source.records - 1)} * kRecordDepth;
      fragments[i].template load<kScales>(source, source.record(line * kRecordColumns, k), 0, lane,
                                          thread.shared);
    }
    const float outer_scale = source.outer_scale ? *source.outer_scale : 1;
    UNROLL for (int side = 0; side < 2; ++side) {
      std::byte* const column =
          target.data + (line * kRecordColumns + side * 8 + lane / 4) * target.line_bytes;
      UNROLL for (int i = 0; i < kWarpRecords; ++i) {
        const Words pairs = transposed(values_of(fragments[i], side, outer_scale), lane);
        if (first + i < source.records) at<Words>(column, (first + i) * 4 + lane % 4) = pairs;
      }
    }
  }

  // Of one of the lane's two columns.
  static HOST_DEVICE Words values_of(const Fragment<A>& fragment, int side, float outer_scale) {
    constexpr float kShortfall = Fragment<A>::kShortfall;
    Words pairs;
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint32_t codes = fragment.steps[0][i / 2][i % 2 * 2 + side];
      const float scale = fragment.scales[i / 2 % A::kGroups][side] * outer_scale;
      pairs[i] = Half::pair(Half::low(codes) * kShortfall * scale, Half::high(codes) * kShortfall * scale);
    }
    return pairs;
  }

  // Four lanes hold every fourth pair of a column, and trade them for four in a row.
  static HOST_DEVICE Words transposed(Words pairs, int lane) {
    UNROLL for (int mask = 1; mask <= 2; ++mask) {
      const bool is_upper = (lane & mask) != 0;
      UNROLL for (int other = 0; other < 2; ++other) {
        uint32_t& lower = pairs[other * (3 - mask)];
        uint32_t& upper = pairs[other * (3 - mask) + mask];
        const uint32_t traded = shuffle_xor(is_upper ? +lower : +upper, mask);
        lower = is_upper ? traded : lower;
        upper = is_upper ? upper : traded;
      }
    }
    return pairs;
  }
};

// The kernel for quantized weights that are decoded to this type.
template <class Half>
Entry unpack_entry(const Packed& b);

}  // namespace tilefuse::cuda
