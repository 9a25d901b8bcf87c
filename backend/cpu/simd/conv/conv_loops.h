// The inner loops of the convolutions that are no plain product: depthwise ones, and Winograd's.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backend/cpu/simd/products/packed.h"
#include "backend/cpu/simd/vector_loops.h"

namespace tilefuse::cpu {

// Taps of a window that read consecutive pixels of one line.
struct TapRun {
  const float* line;     // The first pixel that may be read.
  int64_t first;         // The pixel, counted from there, that the first tap of the first output reads.
  const float* weights;  // The first tap's row, in the first panel.
};

// One line of a convolution whose channels stay in their lanes: each group has as many outputs as inputs, and
// their number divides a panel. Taps outside [0, length) are skipped.
struct DepthwiseLine {
  std::span<const TapRun> runs;
  int64_t length;
  int64_t pixel_stride;
  int64_t step;  // In pixels, from one output to the next.
  int64_t outputs;
  int64_t columns;
  int64_t group;
  int64_t weight_stride;  // From one panel to the next.
  float* c;
  int64_t c_stride;
  PostOps post_ops{};  // Only `columns` of them are touched.
};
using DepthwiseLoop = void (*)(const DepthwiseLine& line);

// F(4 x 4, 3 x 3) turns each cell of 6 x 6 inputs, and each window of weights, into as many terms. Their
// products, summed over the channels, turn into 4 x 4 outputs.
namespace winograd {

inline constexpr int64_t kOutputSide = 4;
inline constexpr int64_t kSide = 6;
inline constexpr int64_t kTerms = kSide * kSide;
// One row of the terms of a block of weights takes 24 kB, and so stays in L1.
inline constexpr int64_t kDepth = 32;
inline constexpr int64_t kColumns = 2 * kPanel;

// The pixels of an image around a line of cells. Those outside the ranges count as zero.
struct Cells {
  const float* data;  // The first pixel inside.
  int64_t line_stride;
  int64_t pixel_stride;
  int64_t top;  // These two give the first cell's corner, counted from there.
  int64_t left;
  int64_t lines;
  int64_t pixels;
  int64_t count;
  int64_t channels;
};

// Panels of a convolution's weight, from some input channel on.
struct Weights {
  const float* data;
  int64_t tap_stride;
  int64_t panel_stride;
  int64_t panels;
};

// Runs of memory to fetch into the cache along the way.
struct Upcoming {
  const std::byte* data = nullptr;
  int64_t run_bytes = 0;
  int64_t run_stride = 0;
  int64_t runs = 0;
};

// sums = inputs · weights for each term, or sums += that. Each is one running sum along the depth.
struct Block {
  const float* inputs;  // [terms][cells][kDepth]
  Weights weights;
  float* sums;          // [terms][cells][kColumns]
  int64_t term_stride;  // Of both.
  int64_t cells;
  int64_t depth;
  bool continues;
  float* scratch;  // For kSide * kDepth * kColumns floats.
  std::array<Upcoming, 2> upcoming;
};

}  // namespace winograd

struct ConvLoops {
  // Null unless there is a loop for runs of so many taps. Single taps have one for any step.
  DepthwiseLoop (*find_depthwise)(int64_t taps, int64_t step, int64_t group);

  // Writes [blocks of channels][terms][cells][kDepth].
  void (*transform_inputs)(const winograd::Cells& cells, float* terms, int64_t term_stride);
  void (*multiply_terms)(const winograd::Block& block);
  // Writes [kOutputSide][width][kColumns], where the last cell may be cut short. A panel of a cell that comes
  // out with NaN or an infinity is summed again tap by tap, since the transforms spread those to outputs that
  // never read them.
  void (*transform_sums)(const float* sums, int64_t term_stride, const winograd::Cells& cells,
                         const winograd::Weights& weights, float* outputs, int64_t width);
};

Variants<ConvLoops> conv_variants();

}  // namespace tilefuse::cpu
