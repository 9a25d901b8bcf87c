// Kernels that make each element from a window of its neighbours.
#pragma once

#include "backend/cuda/kernels/access.h"

namespace tilefuse::cuda {

// How windows slide along one axis.
struct WindowAxis {
  // Consecutive taps.
  struct Taps {
    int64_t begin;
    int64_t end;
  };

  int64_t length;  // Of the input.
  int64_t windows;
  int64_t taps;
  int64_t stride;
  int64_t dilation;
  int64_t before;

  HOST_DEVICE int64_t position(int64_t window, int64_t tap) const {
    return window * stride + tap * dilation - before;
  }
  // Those of a window whose positions lie from `low` up to `high`.
  HOST_DEVICE Taps taps_within(int64_t window, int64_t low, int64_t high) const {
    const auto below = [&](int64_t limit) {
      return smaller((larger<int64_t>(limit - position(window, 0), 0) + dilation - 1) / dilation, taps);
    };
    return {below(low), below(high)};
  }
};

// ir::Pool, for all but the positions of maxima.
struct PoolWindows {
  int64_t count;
  int64_t columns;
  RowAxes axes;
  Access output;
  Access input;    // At the start of the pooled axis.
  Access windows;  // It has no data. Its offsets are the windows' numbers.
  int64_t input_step;
  WindowAxis axis;
  float identity;
  bool is_max;
  bool is_mean;
  int64_t counted_before;  // The padding that a mean counts.
  int64_t counted_after;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / columns;
    const int64_t column = item % columns;
    const int64_t start = input.offset(axes, row, column);
    const int64_t window = windows.offset(axes, row, column);
    const auto [begin, end] = axis.taps_within(window, 0, axis.length);
    float result = identity;
    for (int64_t tap = begin; tap < end; ++tap) {
      const float x = input.get(start + axis.position(window, tap) * input_step);
      result = !is_max ? result + x : std::isnan(x) ? x : larger(result, x);
    }
    if (is_mean) {
      const WindowAxis::Taps counted = axis.taps_within(window, -counted_before, axis.length + counted_after);
      result /= static_cast<float>(larger<int64_t>(counted.end - counted.begin, 1));
    }
    output.set(output.offset(axes, row, column), result);
  }
};

// A convolution that cuDNN does not take. All three tensors are dense, with their channels last.
struct PlainConvolution {
  static constexpr int kMostAxes = 3;

  int64_t count;
  Elements x;
  Elements weights;  // [filters, taps..., channels of a group]
  Elements output;
  int64_t channels;
  int64_t filters;
  int64_t groups;
  int rank;
  WindowAxis axes[kMostAxes];
  int64_t taps;

  HOST_DEVICE void operator()(int64_t item) const {
    const int64_t filter = item % filters;
    const int64_t depth = channels / groups;
    const int64_t first_channel = filter / (filters / groups) * depth;
    float sum = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t pixel = source_of(item / filters, tap);
      for (int64_t k = 0; pixel >= 0 && k < depth; ++k)
        sum = std::fma(x.get(pixel * channels + first_channel + k),
                       weights.get((filter * taps + tap) * depth + k), sum);
    }
    output.set(item, sum);
  }

 private:
  // The pixel of x that a tap joins to one of the output, or -1 in the padding.
  HOST_DEVICE int64_t source_of(int64_t pixel, int64_t tap) const {
    int64_t source = 0;
    int64_t pitch = 1;
    NO_UNROLL for (int number = rank - 1; number >= 0; --number) {
      const WindowAxis& axis = axes[number];
      const int64_t position = axis.position(pixel % axis.windows, tap % axis.taps);
      if (position < 0 || position >= axis.length) return -1;
      source += position * pitch;
      pitch *= axis.length;
      pixel /= axis.windows;
      tap /= axis.taps;
    }
    return source + pixel * pitch;
  }
};

}  // namespace tilefuse::cuda
