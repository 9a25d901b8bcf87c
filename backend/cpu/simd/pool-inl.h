// Pools rows where they lie, in their own type.
#if defined(TILEFUSE_SIMD_POOL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_POOL_INL_H
#undef TILEFUSE_SIMD_POOL_INL_H
#else
#define TILEFUSE_SIMD_POOL_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

enum class Combining { kMax, kMin, kSum, kProduct, kBlend };

template <class T, Combining kHow>
struct RowPool {
  using Tag = hn::Repartition<T, Floats>;
  static constexpr int64_t kWidth = hn::MaxLanes(Tag());

  static HWY_INLINE hn::Vec<Tag> combine(hn::Vec<Tag> x, hn::Vec<Tag> y, const float* weights, int64_t tap) {
    if constexpr (kHow == Combining::kBlend) {
      return hn::MulAdd(y, splat(weights[tap]), x);
    } else if constexpr (std::is_same_v<T, float>) {
      return kHow == Combining::kSum       ? hn::Add(x, y)
             : kHow == Combining::kProduct ? hn::Mul(x, y)
             : kHow == Combining::kMin     ? minimum(x, y)
                                           : maximum(x, y);
    } else {
      return hn::Max(x, y);
    }
  }

  template <int64_t kCount, bool kIsWhole>
  static HWY_INLINE void pool_vectors(const PooledRows& pooled, const T* from, T* to, int64_t left) {
    const Tag tag;
    Registers<hn::Vec<Tag>, kCount> totals;
    for (int64_t v = 0; v < kCount; ++v) {
      totals[v] = read_first<kIsWhole>(tag, from + v * kWidth, left);
      if constexpr (kHow == Combining::kBlend) totals[v] = hn::Mul(totals[v], splat(pooled.weights[0]));
    }
    for (int64_t tap = 1; tap < pooled.taps; ++tap) {
      from += pooled.tap_stride;
      for (int64_t v = 0; v < kCount; ++v)
        totals[v] =
            combine(totals[v], read_first<kIsWhole>(tag, from + v * kWidth, left), pooled.weights, tap);
    }
    for (int64_t v = 0; v < kCount; ++v) {
      if constexpr (kHow == Combining::kSum) totals[v] = hn::Mul(totals[v], splat(pooled.factor));
      write_first<kIsWhole>(totals[v], tag, to + v * kWidth, left);
    }
  }

  static void run(const PooledRows& given) {
    const PooledRows pooled = given;  // A copy, which the stores cannot alias.
    for (int64_t row = 0; row < pooled.rows; ++row) {
      const T* from = reinterpret_cast<const T*>(pooled.from.data) + row * pooled.from.row_stride;
      T* to = reinterpret_cast<T*>(pooled.to.data) + row * pooled.to.row_stride;
      int64_t left = pooled.columns;
      for (; left >= 4 * kWidth; left -= 4 * kWidth, from += 4 * kWidth, to += 4 * kWidth)
        pool_vectors<4, true>(pooled, from, to, left);
      for (; left >= kWidth; left -= kWidth, from += kWidth, to += kWidth)
        pool_vectors<1, true>(pooled, from, to, left);
      if (left > 0) pool_vectors<1, false>(pooled, from, to, left);
    }
  }
};

inline PoolLoop find_pool(ir::Function function, ElementType type) {
  using enum Combining;
  if (type != ElementType::kFloat32) {
    if (function != ir::Function::kMax) return nullptr;
    return type == ElementType::kInt8    ? RowPool<int8_t, kMax>::run
           : type == ElementType::kUint8 ? RowPool<uint8_t, kMax>::run
                                         : nullptr;
  }
  switch (function) {
    case ir::Function::kAdd: return RowPool<float, kSum>::run;
    case ir::Function::kMul: return RowPool<float, kProduct>::run;
    case ir::Function::kMin: return RowPool<float, kMin>::run;
    case ir::Function::kMax: return RowPool<float, kMax>::run;
    default: return nullptr;
  }
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
