// Products of a cache in int8 and rows in int16. Every instruction set gives the same exact sums.
#if defined(TILEFUSE_SIMD_INT16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_INT16_INL_H
#undef TILEFUSE_SIMD_INT16_INL_H
#else
#define TILEFUSE_SIMD_INT16_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "backend/cpu/simd/products/chunk-inl.h"
#include "backend/cpu/simd/products/int16_loops.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::int16 {

using Int16Product = CachedProduct<Int16Rows>;

inline constexpr hn::Repartition<int16_t, Floats> kPairs;

// Gives NaN if the row is not finite.
HWY_INLINE float largest_magnitude(const float* row, int64_t columns) {
  // The reciprocal of a smaller scale could overflow, so a row of smaller numbers gets fewer bits.
  WordVector largest = hn::BitCast(kWords, splat(0x1p-110F));
  // As integers, the bits of NaN exceed any other's.
#pragma GCC unroll 2
  for (int64_t column = 0; column < columns; column += kLanes)
    largest = hn::Max(largest, hn::BitCast(kWords, hn::Abs(read(row + column))));
  const auto magnitude = std::bit_cast<float>(hn::ReduceMax(kWords, largest));
  return magnitude == INFINITY ? NAN : magnitude;
}

inline void round_rows(const float* from, int64_t stride, int64_t rows, int64_t columns,
                       const Int16Rows& to) {
  // No row's product with bytes can overflow.
  const auto most =
      static_cast<float>(std::min<int64_t>(INT16_MAX, INT32_MAX / 128 / std::max(columns, kPanel)));
  for (int64_t row = 0; row < rows; ++row)
    to.scales[row] = largest_magnitude(from + row * stride, columns) / most;
  const Vector without_fraction = splat(0x1.8p23F);  // A sum with this has a rounded integer in its low bits.
  const hn::Rebind<int16_t, Floats> codes;
  for (int64_t row = 0; row < rows; ++row, from += stride) {
    const Vector factor = splat(1 / to.scales[row]);
    int16_t* own = to.codes + row * to.stride;
#pragma GCC unroll 2
    for (int64_t column = 0; column < columns; column += kLanes) {
      const Vector marked = hn::MulAdd(read(from + column), factor, without_fraction);
      const WordVector rounded = hn::Sub(hn::BitCast(kWords, marked), hn::BitCast(kWords, without_fraction));
      hn::StoreU(hn::DemoteTo(codes, rounded), codes, own + column);
    }
  }
}

// Two rows of a panel, in the form in which `plus_pairs` takes each column's two terms.
HWY_INLINE Registers<WordVector, kPanelVectors> pairs_of(const int8_t* first, const int8_t* second) {
  Registers<WordVector, kPanelVectors> pairs;
  if constexpr (kPanelVectors == 1) {
    const hn::Rebind<int8_t, Floats> bytes;
    const WordVector x = hn::PromoteTo(kWords, hn::LoadU(bytes, first));
    const WordVector y = hn::PromoteTo(kWords, hn::LoadU(bytes, second));
    pairs[0] = hn::BitwiseIfThenElse(hn::Set(kWords, 0xFFFF), x, hn::ShiftLeft<16>(y));
  } else {
    const hn::Rebind<int8_t, decltype(kPairs)> bytes;
    for (int64_t v = 0; v < kPanelVectors; v += 2) {
      const auto x = hn::PromoteTo(kPairs, hn::LoadU(bytes, first + v * kLanes));
      const auto y = hn::PromoteTo(kPairs, hn::LoadU(bytes, second + v * kLanes));
      pairs[v] = hn::BitCast(
          kWords, HWY_ARCH_ARM_A64 ? hn::ConcatLowerLower(kPairs, y, x) : hn::InterleaveLower(kPairs, x, y));
      pairs[v + 1] = hn::BitCast(
          kWords, HWY_ARCH_ARM_A64 ? hn::ConcatUpperUpper(kPairs, y, x) : hn::InterleaveUpper(kPairs, x, y));
    }
  }
  return pairs;
}

#ifndef TILEFUSE_EXTENSION  // It would bring its own.
// Each word of `factors` holds two consecutive codes of one row of a.
HWY_INLINE WordVector plus_pairs(WordVector sums, WordVector pairs, WordVector factors) {
  const auto x = hn::BitCast(kPairs, pairs);
  const auto y = hn::BitCast(kPairs, factors);
#if HWY_ARCH_ARM_A64
  // Arm would need twice the instructions to add neighbouring products.
  const int32x4_t first = vmlal_laneq_s16(sums.raw, vget_low_s16(x.raw), y.raw, 0);
  return WordVector(vmlal_high_laneq_s16(first, x.raw, y.raw, 1));
#elif HWY_TARGET == HWY_AVX3_DL
  WordVector unused = hn::Zero(kWords);  // VNNI adds both products to the first sum.
  return hn::ReorderWidenMulAccumulate(kWords, x, y, sums, unused);
#else
  Registers<WordVector, 1> products;
  products[0] = hn::WidenMulPairwiseAdd(kWords, x, y);
  sums = pinned(hn::Add(sums, products[0]));
  keep_until_here(products);
  return sums;
#endif
}
#endif

template <int64_t kRows, int64_t kPanels>
class PairSums {
 public:
  static constexpr int64_t kVectors = kPanels * kPanelVectors;

  HWY_INLINE PairSums() {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) sums_[row].fill(hn::Zero(kWords));
  }

  // Adds the product of two columns of a and two rows of one panel of b.
  HWY_INLINE void add(const int16_t* a, int64_t a_stride, int64_t panel, const int8_t* b, int64_t b_stride) {
    const Registers<WordVector, kPanelVectors> pairs = pairs_of(b, b + b_stride);
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) {
      int32_t both;
      std::memcpy(&both, a + row * a_stride, sizeof both);
      const WordVector factors = hn::Set(kWords, both);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kPanelVectors; ++v) {
        WordVector& sum = sums_[row][panel * kPanelVectors + v];
        sum = plus_pairs(sum, pairs[v], factors);
      }
    }
    keep_until_here(pairs);
  }

  HWY_INLINE Vector total(int64_t row, int64_t v) const {
    WordVector sum = sums_[row][v];
    if constexpr (kLanes == 8) {  // AVX2 interleaves within each half of a vector.
      sum = v % 2 == 0 ? hn::ConcatLowerLower(kWords, sums_[row][v | 1], sum)
                       : hn::ConcatUpperUpper(kWords, sum, sums_[row][v & ~1]);
    }
    return pinned(hn::ConvertTo(kFloats, sum));
  }

 private:
  Registers<Registers<WordVector, kVectors>, kRows> sums_;
};

// With AVX-512's dot product, the sums of few rows and one panel would wait for each other.
constexpr int64_t panels_with(int64_t rows) { return kLanes == kPanel ? cached::panels_for(rows) : 1; }

struct Keys {
  template <int64_t kRows, int64_t kPanels = panels_with(kRows)>
  static void multiply(const Int16Product& product, int64_t row, const float* scales) {
    const CachedChunk& chunk = product.b;
    const int64_t a_stride = product.a.stride;
    const int64_t b_stride = chunk.row_stride;
    const int64_t c_stride = product.c_stride;
    const int64_t length = chunk.length;
    const float* a_scales = product.a.scales + row;
    int64_t panel = product.first / kPanel;
    for (; (panel + kPanels - 1) * kPanel < product.end; panel += kPanels) {
      Registers<const int8_t*, kPanels> keys;
      Registers<const int8_t*, kPanels> upcoming;
      for (int64_t p = 0; p < kPanels; ++p) {
        keys[p] = cached::panel_at<int8_t>(chunk.panels, panel + p);
        upcoming[p] = cached::panel_at<int8_t>(chunk.upcoming, panel + p);
        __builtin_prefetch(upcoming[p] + length * kPanel, 0, /*to the L2 cache*/ 2);  // The scales.
      }
      PairSums<kRows, kPanels> sums;
      const int16_t* a = product.a.codes + row * a_stride;
      // If the length is odd, the last pair reads a row too many, and multiplies it by a's padding of 0.
#pragma GCC unroll 1
      for (int64_t k = 0, offset = 0; k < length; k += 2, offset += 2 * b_stride) {
#pragma GCC unroll 4
        for (int64_t p = 0; p < kPanels; ++p) {
          __builtin_prefetch(upcoming[p] + k * kPanel, 0, /*to the L2 cache*/ 2);
          sums.add(a + k, a_stride, p, keys[p] + offset, b_stride);
        }
      }
      float* c = product.c + row * c_stride + panel * kPanel;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; ++i, c = advanced(c, c_stride)) {
        const Vector own = splat(a_scales[i]);
#pragma GCC unroll 4
        for (int64_t v = 0; v < sums.kVectors; ++v) {
          const Vector scale = hn::Mul(own, read(scales + panel * kPanel + v * kLanes));
          write(hn::Mul(sums.total(i, v), scale), c + v * kLanes);
        }
      }
    }
    if constexpr (kPanels > 1) {
      Int16Product rest = product;
      rest.first = panel * kPanel;
      multiply<kRows, 1>(rest, row, scales);
    }
  }
};

struct Values {
  template <int64_t kRows, int64_t kPanels = panels_with(kRows)>
  static void multiply(const Int16Product& product, int64_t row, int64_t column) {
    const CachedChunk& chunk = product.b;
    const int64_t a_stride = product.a.stride;
    const int64_t b_stride = chunk.row_stride;
    const int64_t c_stride = product.c_stride;
    const float* a_scales = product.a.scales + row;
    for (; column + kPanels * kPanel <= chunk.length; column += kPanels * kPanel) {
      PairSums<kRows, kPanels> sums;
      for (int64_t panel = product.first / kPanel; panel * kPanel < product.end; ++panel) {
        const int16_t* a = product.a.codes + row * a_stride + panel * kPanel;
        const int8_t* b = cached::panel_at<int8_t>(chunk.panels, panel) + column;
        // Each pass over the positions fetches its share of the panel, and a line more for the scales.
        const std::byte* upcoming = chunk.upcoming[panel] + column * kPanel;
        for (int64_t byte = 0; byte <= kPanels * kPanel * kPanel; byte += 64)
          __builtin_prefetch(upcoming + byte, 0, /*to the L2 cache*/ 2);
#pragma GCC unroll 2
        for (int64_t position = 0; position < kPanel; position += 2, b += 2 * b_stride) {
#pragma GCC unroll 4
          for (int64_t p = 0; p < kPanels; ++p) sums.add(a + position, a_stride, p, b + p * kPanel, b_stride);
        }
      }
      float* c = product.c + row * c_stride + column;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; ++i, c = advanced(c, c_stride)) {
        const Vector scale = splat(a_scales[i]);
#pragma GCC unroll 4
        for (int64_t v = 0; v < sums.kVectors; ++v)
          write(hn::MulAdd(sums.total(i, v), scale, read(c + v * kLanes)), c + v * kLanes);
      }
    }
    if constexpr (kPanels > 1) multiply<kRows, 1>(product, row, column);
  }
};

inline void multiply_keys(const Int16Product& product, const float* scales) {
  cached::multiply_in_bands<Keys>(product, scales);
}

inline void multiply_values(const Int16Product& product) {
  cached::multiply_in_bands<Values>(product, int64_t{0});
}

inline constexpr Int16Loops kLoops{round_rows, multiply_keys, multiply_values};

}  // namespace tilefuse::cpu::HWY_NAMESPACE::int16
HWY_AFTER_NAMESPACE();

#endif
