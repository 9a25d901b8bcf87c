// A window slides along a line: each pixel is loaded once, and serves every tap that reads it.
#if defined(TILEFUSE_SIMD_DEPTHWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_DEPTHWISE_INL_H
#undef TILEFUSE_SIMD_DEPTHWISE_INL_H
#else
#define TILEFUSE_SIMD_DEPTHWISE_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/conv/conv_loops.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::depthwise {

// With the widest window's weights and one pixel, their sums fill AVX2's registers.
inline constexpr int64_t kOutputs = 8;

// One vector of channels for up to kOutputs pixels. A kStep of 0 stands for the line's own.
template <int64_t kTaps, int64_t kStep, bool kIsGrouped, bool kIsWhole>
class Slider {
 public:
  HWY_INLINE Slider(const DepthwiseLine& line, int64_t output, int64_t column)
      : line_(line),
        step_(kStep == 0 ? line.step : kStep),
        output_(output),
        count_(std::min(kOutputs, line.outputs - output)),
        column_(column),
        lanes_(line.columns - column) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kOutputs; ++i) sums_[i][0] = splat(0);
  }

  HWY_INLINE void add(const TapRun& run) {
    const int64_t first = run.first + output_ * step_;
    const float* pixels = run.line + first * line_.pixel_stride;
    const float* weights = run.weights + column_ / kPanel * line_.weight_stride + column_ % kPanel;
    const int64_t end = std::min(line_.length, first + (count_ - 1) * step_ + kTaps);
    const bool is_inside = first >= 0 && end - first == (kOutputs - 1) * step_ + kTaps;
    const int64_t group = kIsGrouped ? line_.group : 1;
    for (int64_t k = 0; k < group; ++k) {
      // Each lane takes channel k of its group.
      const int64_t source = (column_ & -group) + (k & -kLanes);
      const auto lanes = hn::IndicesFromVec(
          kFloats, hn::Add(hn::And(hn::Iota(kWords, 0), hn::Set(kWords, static_cast<int32_t>(-group))),
                           hn::Set(kWords, static_cast<int32_t>(k % kLanes))));
      Registers<Vector, kTaps> taps;
#pragma GCC unroll 8
      for (int64_t tap = 0; tap < kTaps; ++tap) taps[tap] = read(weights + (tap * group + k) * kPanel);
      if (kIsWhole && is_inside) {
        slide<false>(pixels + source, taps, lanes, 0, 0);
      } else {
        slide<true>(pixels + source, taps, lanes, first, std::max<int64_t>(end, 0));
      }
    }
  }

  HWY_INLINE void finish() {
    const PostOps& post_ops = line_.post_ops;
    for (size_t side = 0; side < post_ops.addend_count; ++side) {
      const auto [data, stride] = post_ops.addends[side];
      const float* addend = data + output_ * stride + column_;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kOutputs; ++i, addend = advanced(addend, stride)) {
        if (i < count_) sums_[i][0] = hn::Add(read_first<kIsWhole>(kFloats, addend, lanes_), sums_[i][0]);
      }
    }
    if (post_ops.rectifier) rectify(*post_ops.rectifier, sums_);
    const int64_t stride = post_ops.to ? post_ops.to_stride : line_.c_stride;
    float* to = (post_ops.to ? post_ops.to : line_.c) + output_ * stride + column_;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kOutputs; ++i, to = advanced(to, stride)) {
      if (i < count_) write_first<kIsWhole>(sums_[i][0], kFloats, to, lanes_);
    }
  }

 private:
  // Single taps read only every step'th pixel, and so look like a step of 1.
  static constexpr int64_t kHop = kTaps == 1 ? 1 : kStep;

  template <bool kChecks, class Indices>
  HWY_INLINE void slide(const float* pixel, const Registers<Vector, kTaps>& taps, Indices lanes,
                        int64_t position, int64_t end) {
    const int64_t advance = kTaps == 1 ? step_ : 1;
    const int64_t stride = advance * line_.pixel_stride;
#pragma GCC unroll 32
    for (int64_t x = 0; x < (kOutputs - 1) * kHop + kTaps;
         ++x, pixel = advanced(pixel, stride), position += advance) {
      if (kChecks && static_cast<uint64_t>(position) >= static_cast<uint64_t>(end)) continue;
      Vector values = read_first<kIsWhole>(kFloats, pixel, lanes_);
      if constexpr (kIsGrouped) values = hn::TableLookupLanes(values, lanes);
#pragma GCC unroll 8
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        const int64_t i = (x - tap) / kHop;
        if (x >= tap && (x - tap) % kHop == 0 && i < kOutputs)
          sums_[i][0] = plus_product(sums_[i][0], values, taps[tap]);
      }
    }
  }

  const DepthwiseLine& line_;
  int64_t step_;
  int64_t output_;
  int64_t count_;
  int64_t column_;
  int64_t lanes_;
  Registers<Registers<Vector, 1>, kOutputs> sums_;
};

template <int64_t kTaps, int64_t kStep, bool kIsGrouped, bool kIsWhole>
HWY_NOINLINE void convolve_columns(const DepthwiseLine& line, int64_t begin, int64_t end) {
  for (int64_t output = 0; output < line.outputs; output += kOutputs) {
    for (int64_t column = begin; column < end; column += kLanes) {
      Slider<kTaps, kStep, kIsGrouped, kIsWhole> slider(line, output, column);
      for (const TapRun& run : line.runs) slider.add(run);
      slider.finish();
    }
  }
}

template <int64_t kTaps, int64_t kStep, bool kIsGrouped>
void convolve(const DepthwiseLine& line) {
  const int64_t whole = line.columns / kLanes * kLanes;
  if (whole > 0) convolve_columns<kTaps, kStep, kIsGrouped, true>(line, 0, whole);
  if (whole < line.columns) convolve_columns<kTaps, kStep, kIsGrouped, false>(line, whole, line.columns);
}

inline DepthwiseLoop find(int64_t taps, int64_t step, int64_t group) {
  const bool is_grouped = group > 1;
  if (taps == 1) return is_grouped ? convolve<1, 0, true> : convolve<1, 0, false>;
  if (taps == 3 && step == 1) return is_grouped ? convolve<3, 1, true> : convolve<3, 1, false>;
  if (taps == 3 && step == 2) return is_grouped ? convolve<3, 2, true> : convolve<3, 2, false>;
  if (is_grouped) return nullptr;
  if (taps == 5 && step == 1) return convolve<5, 1, false>;
  if (taps == 5 && step == 2) return convolve<5, 2, false>;
  return taps == 7 && step == 1 ? convolve<7, 1, false> : nullptr;
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE::depthwise
HWY_AFTER_NAMESPACE();

#endif
