// The passes over one row that softmax, attention and the norms are made of.
#if defined(TILEFUSE_SIMD_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_ROWS_INL_H
#undef TILEFUSE_SIMD_ROWS_INL_H
#else
#define TILEFUSE_SIMD_ROWS_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

inline float largest(const float* row, int64_t count) {
  Registers<Vector, kPanelVectors> best;
  for (Vector& part : best) part = splat(-std::numeric_limits<float>::infinity());
  for (int64_t column = 0; column < count; column += kPanel) {
    for (int64_t v = 0; v < kPanelVectors; ++v) best[v] = hn::Max(read(row + column + v * kLanes), best[v]);
  }
  for (int64_t v = 1; v < kPanelVectors; ++v) best[0] = hn::Max(best[0], best[v]);
  return hn::ReduceMax(kFloats, best[0]);
}

// One partial sum for each column of a panel, which hides the latency of the additions.
struct PanelSum {
  HWY_INLINE PanelSum() {
    for (Vector& part : parts) part = splat(0);
  }
  HWY_INLINE void add(int64_t v, Vector term) { parts[v] = hn::Add(parts[v], term); }
  HWY_INLINE float total() const {
    Vector all = parts[0];
    for (int64_t v = 1; v < kPanelVectors; ++v) all = hn::Add(all, parts[v]);
    return hn::ReduceSum(kFloats, all);
  }

  Registers<Vector, kPanelVectors> parts;
};

inline float exponentiate(float* row, int64_t count, float shift) {
  PanelSum sum;
  for (float* panel = row; panel < row + count; panel += kPanel) {
    for (int64_t v = 0; v < kPanelVectors; ++v) {
      const Vector weight = exp_of_nonpositive(hn::Sub(read(panel + v * kLanes), splat(shift)));
      write(weight, panel + v * kLanes);
      sum.add(v, weight);
    }
  }
  return sum.total();
}

inline void scale(float* row, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) write(hn::Mul(read(row + i), splat(factor)), row + i);
}

template <bool kSquared>
HWY_INLINE float sum_row(const float* row, int64_t count) {
  PanelSum sum;
  for (const float* panel = row; panel < row + count; panel += kPanel) {
    for (int64_t v = 0; v < kPanelVectors; ++v) {
      const Vector x = read(panel + v * kLanes);
      sum.add(v, kSquared ? hn::Mul(x, x) : x);
    }
  }
  return sum.total();
}

// Two passes, since mean(x^2) - mean(x)^2 cancels badly when the mean is large.
inline void normalize(float* row, int64_t columns, float epsilon, bool centered) {
  const int64_t count = padded(columns);
  const auto divisor = static_cast<float>(columns);
  if (centered) {
    const Vector mean = splat(sum_row<false>(row, count) / divisor);
    for (int64_t i = 0; i < count; i += kLanes) write(hn::Sub(read(row + i), mean), row + i);
    std::fill(row + columns, row + count, 0.0F);
  }
  scale(row, count, 1 / __builtin_sqrtf(sum_row<true>(row, count) / divisor + epsilon));
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
