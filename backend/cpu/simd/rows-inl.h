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

// Calls `pass.step(column, v, left)` for vector v of each panel. In whole panels `left` is a constant, and so
// costs nothing.
template <class Pass>
HWY_INLINE Pass along_row(int64_t columns, Pass pass) {
  int64_t column = 0;
#pragma GCC unroll 2
  for (; column + kPanel <= columns; column += kPanel) {
    for (int64_t v = 0; v < kPanelVectors; ++v) pass.step(column + v * kLanes, v, kLanes);
  }
  if (column < columns) {
    for (int64_t v = 0; v < kPanelVectors; ++v)
      pass.step(column + v * kLanes, v, columns - column - v * kLanes);
  }
  return pass;
}

// One partial sum for each column of a panel, which hides the latency of the additions.
struct PanelSum {
  HWY_INLINE PanelSum() { parts.fill(splat(0)); }
  HWY_INLINE void add(int64_t v, Vector term) { parts[v] = hn::Add(parts[v], term); }
  // In one order for vectors of every width, so that x86 and Arm get the same bits.
  HWY_INLINE float total() const {
    Registers<Vector, kPanelVectors> halves = parts;
    for (int64_t count = kPanelVectors / 2; count > 0; count /= 2) {
      for (int64_t v = 0; v < count; ++v) halves[v] = hn::Add(halves[v], halves[v + count]);
    }
    Vector all = halves[0];
    if constexpr (kLanes > 8) all = hn::Add(all, hn::ConcatLowerUpper(kFloats, all, all));
    if constexpr (kLanes > 4) all = hn::Add(all, hn::SwapAdjacentBlocks(all));
    all = hn::Add(all, hn::Reverse4(kFloats, all));
    return hn::GetLane(hn::Add(all, hn::Reverse2(kFloats, all)));
  }

  Registers<Vector, kPanelVectors> parts;
};

struct FindLargest {
  const float* row;
  Vector best;

  HWY_INLINE void step(int64_t column, int64_t /*v*/, int64_t left) {
    best = hn::Max(read_some(row + column, left, -INFINITY), best);
  }
};

// This pass is bound by arithmetic, so it also prefetches what the next block will read and write.
struct Exponentiate {
  const float* from;
  float* to;
  const float* next_from;
  const float* next_to;
  float shift;
  PanelSum sum{};

  HWY_INLINE void step(int64_t column, int64_t v, int64_t left) {
    if (v == 0 && from != to) {
      __builtin_prefetch(next_from + column);
      __builtin_prefetch(next_to + column);
    }
    const Vector weight =
        exp_of_nonpositive(hn::Sub(read_some(from + column, left, -INFINITY), splat(shift)));
    write_some(weight, to + column, left);
    sum.add(v, weight);
  }
};

template <bool kSquared>
struct SumDeviations {
  const float* row;
  float center;
  PanelSum sum{};

  HWY_INLINE void step(int64_t column, int64_t v, int64_t left) {
    const Vector x = hn::Sub(read_some(row + column, left, center), splat(center));
    sum.add(v, kSquared ? hn::Mul(x, x) : x);
  }
};

struct ScaleDeviations {
  const float* from;
  float* to;
  float center;
  float factor;

  HWY_INLINE void step(int64_t column, int64_t /*v*/, int64_t left) const {
    write_some(hn::Mul(hn::Sub(read_some(from + column, left, 0), splat(center)), splat(factor)), to + column,
               left);
  }
};

inline void scale(float* row, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) write(hn::Mul(read(row + i), splat(factor)), row + i);
}

// Each pass goes over all the rows, so that one row's wait for its result overlaps with the work on the next.
inline void exponentiate(const RowBlock& block, float* largest, float* totals) {
  const auto [rows, columns, from, from_stride, to, to_stride] = block;
  for (int64_t row = 0; row < rows; ++row) {
    const Vector best = along_row(columns, FindLargest{from + row * from_stride, splat(largest[row])}).best;
    largest[row] = hn::ReduceMax(kFloats, best);
  }
  for (int64_t row = 0, next = rows; row < rows; ++row, ++next) {
    const Exponentiate pass{from + row * from_stride, to + row * to_stride, from + next * from_stride,
                            to + next * to_stride, largest[row] == -INFINITY ? 0 : largest[row]};
    totals[row] = along_row(columns, pass).sum.total();
  }
}

inline void softmax(const RowBlock& block) {
  const auto [rows, columns, from, from_stride, to, to_stride] = block;
  std::array<float, RowBlock::kMostRows> largest;
  std::array<float, RowBlock::kMostRows> totals;
  largest.fill(-INFINITY);
  exponentiate(block, largest.data(), totals.data());
  for (int64_t row = 0; row < rows; ++row)
    along_row(columns, ScaleDeviations{to + row * to_stride, to + row * to_stride, 0, 1 / totals[row]});
}

// The mean comes first, since mean(x^2) - mean(x)^2 cancels badly when it is large.
inline void normalize(const RowBlock& block, float epsilon, bool centered) {
  const auto [rows, columns, from, from_stride, to, to_stride] = block;
  const auto divisor = static_cast<float>(columns);
  std::array<float, RowBlock::kMostRows> means{};
  std::array<float, RowBlock::kMostRows> factors;
  for (int64_t row = 0; centered && row < rows; ++row)
    means[row] = along_row(columns, SumDeviations<false>{from + row * from_stride, 0}).sum.total() / divisor;
  for (int64_t row = 0; row < rows; ++row) {
    const float squares =
        along_row(columns, SumDeviations<true>{from + row * from_stride, means[row]}).sum.total();
    factors[row] = 1 / __builtin_sqrtf(squares / divisor + epsilon);
  }
  for (int64_t row = 0; row < rows; ++row)
    along_row(columns,
              ScaleDeviations{from + row * from_stride, to + row * to_stride, means[row], factors[row]});
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
