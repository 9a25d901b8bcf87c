// epilogue(a few rows · dense weights) in float32. The time goes into reading the weights, and cutting each
// into planes for the tensor cores would take longer than multiplying it.
#pragma once

#include "backend/cuda/kernels/formula.h"
#include "backend/cuda/kernels/products/packed.h"

namespace tilefuse::cuda {

// A warp takes a column, and a block one strip of each row.
struct Dots {
  static constexpr int kResidentBlocks = 4;
  static constexpr int kMostRows = 4;
  static constexpr int kSharedBytes = kMostRows * sizeof(Lanes<kLanes>);
  static_assert(kMostThreads == kLanes * kWarp);

  std::byte* a;  // Its rows are whole, aligned words.
  int64_t a_line_bytes;
  Packed b;
  int64_t first_row;
  int rows;
  int words;  // In a row.
  Formula epilogue;

  HOST_DEVICE void operator()(const Thread& thread) const {
    std::byte* const weights = b.data + (thread.block * kLanes + thread.warp()) * b.line_bytes;
    float sums[kMostRows] = {};
    NO_UNROLL for (int word = thread.lane(); word < words; word += kInFlight * kWarp)
        accumulate(sums, weights, word);

    UNROLL for (int row = 0; row < kMostRows; ++row) {
      const float total = reduce_lanes(sums[row], kWarp, [](float x, float y) { return x + y; });
      if (thread.lane() == 0) at<Lanes<kLanes>>(thread.shared, row)[thread.warp()] = total;
    }
    sync_block();
    if (thread.index < rows) {
      epilogue.finish(at<Lanes<kLanes>>(thread.shared, thread.index),
                      Strip::starting(first_row + thread.index, thread.block * kLanes, epilogue.columns));
    }
  }

 private:
  static constexpr int kInFlight = 4;

  HOST_DEVICE void accumulate(float (&sums)[kMostRows], std::byte* weights, int first) const {
    const auto load = [&](std::byte* line, int i) {
      return first + i * kWarp < words ? at<Floats>(line, first + i * kWarp) : Floats{};
    };
    Floats w[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) w[i] = load(weights, i);
    UNROLL for (int row = 0; row < kMostRows; ++row) {
      if (row >= rows) break;
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const Floats x = load(a + (first_row + row) * a_line_bytes, i);
        UNROLL for (int k = 0; k < 4; ++k) sums[row] = std::fma(x[k], w[i][k], sums[row]);
      }
    }
  }
};

}  // namespace tilefuse::cuda
