// Convolutions of codes, in vectors.
#if defined(TILEFUSE_SIMD_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_CODES_INL_H
#undef TILEFUSE_SIMD_CODES_INL_H
#else
#define TILEFUSE_SIMD_CODES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/simd/conv/code_loops.h"
#include "backend/cpu/simd/products/gathered-inl.h"
#include "backend/cpu/simd/products/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE::codes {

using Code = std::conditional_t<kHasDot, uint8_t, uint16_t>;
using gathered::Band;

template <class V>
HWY_INLINE auto as_codes(V bytes) {
  if constexpr (kHasDot) {
    return bytes;
  } else {
    return hn::PromoteTo(hn::Repartition<Code, Floats>(), bytes);
  }
}

inline void encode_pixels(const Matrix& from, int64_t rows, int64_t columns, uint8_t zero, float* to) {
  const uint8_t flip = (from.type == ElementType::kInt8 ? 0x80 : 0) ^ kByteShift;
  zero ^= kByteShift;
  const auto* source = reinterpret_cast<const uint8_t*>(from.data);
  auto* target = reinterpret_cast<Code*>(to);
  const int64_t row_stride = from.row_stride;
  const int64_t column_stride = from.column_stride;
  if (columns % 4 == 0 && column_stride == 1 && row_stride == columns) columns *= std::exchange(rows, 1);
  const int64_t width = (columns + 3) / 4 * 4;
  if (column_stride != 1 || columns < 4) {
    for (int64_t column = 0; column < width; ++column) {
      for (int64_t row = 0; row < rows; ++row)
        target[row * width + column] =
            column < columns ? source[row * row_stride + column * column_stride] ^ flip : zero;
    }
    return;
  }
  const hn::Repartition<Code, Floats> codes;
  const hn::Rebind<uint8_t, decltype(codes)> bytes;
  constexpr int64_t kWidth = hn::MaxLanes(codes);
  for (int64_t row = 0; row < rows; ++row, source += row_stride, target += width) {
    for (int64_t column = 0; column < columns; column += kWidth) {
      const bool is_whole = column + kWidth <= columns;
      const auto stored =
          is_whole ? hn::LoadU(bytes, source + column)
                   : hn::LoadNOr(hn::Set(bytes, zero ^ flip), bytes, source + column, columns - column);
      const auto own = as_codes(hn::Xor(stored, hn::Set(bytes, flip)));
      is_whole ? hn::StoreU(own, codes, target + column)
               : hn::StoreN(own, codes, target + column, width - column);
    }
  }
}

inline void widen_quads(const float* quads, int64_t rows, float* pairs) {
  for (int64_t row = 0; row < rows; ++row, quads += kPanel, pairs += 2 * kPanel) {
    for (int64_t lane = 0; lane < kPanel; lane += kLanes) {
      const hn::Repartition<int16_t, Floats> halves;
      const auto both = hn::BitCast(halves, read(quads + lane));
      const auto even = hn::ShiftRight<8>(hn::ShiftLeft<8>(both));
      const auto odd = hn::ShiftRight<8>(both);
      write(hn::BitCast(kFloats, hn::InterleaveEven(halves, even, odd)), pairs + lane);
      write(hn::BitCast(kFloats, hn::InterleaveOdd(halves, even, odd)), pairs + kPanel + lane);
    }
  }
}

HWY_INLINE WordVector plus_products(WordVector sum, Vector activations, Vector weights) {
  if constexpr (kHasDot) {
    return plus_dots(sum, hn::BitCast(kWords, activations), hn::BitCast(kWords, weights));
  } else {
    const hn::Repartition<int16_t, Floats> halves;
    return hn::Add(
        sum, hn::WidenMulPairwiseAdd(kWords, hn::BitCast(halves, activations), hn::BitCast(halves, weights)));
  }
}

HWY_NOINLINE inline int32_t sum_of_codes(const GatheredProduct& words, int64_t row) {
  const hn::Repartition<uint64_t, Floats> longs;
  auto total = hn::Zero(longs);
  for (const Segment& segment : words.segments) {
    const float* codes = words.a + words.rows[row] + segment.a_offset;
    for (int64_t k = 0; k < segment.depth; k += kLanes) {
      const auto shifted = hn::BitCast(kBytes, read_some(codes + k, segment.depth - k, 0));
      const auto sums = hn::SumsOf8(hn::Xor(shifted, hn::Set(kBytes, kByteShift)));
      total = hn::Add(total, hn::Sub(sums, hn::Set(longs, uint64_t{8} * kByteShift)));
    }
  }
  return static_cast<int32_t>(hn::ReduceSum(longs, total));
}

HWY_INLINE Vector as_element(WordVector sum, bool gives_int32) {
  return gives_int32 ? hn::BitCast(kFloats, sum) : hn::ConvertTo(kFloats, sum);
}

// Takes the weights' zero points off sums that c holds as int32.
inline void take_off_zeros(const CodeProduct& product) {
  const GatheredProduct& words = product.words;
  for (int64_t row = 0; row < std::ssize(words.rows); ++row) {
    const WordVector codes = hn::Set(kWords, sum_of_codes(words, row));
    float* c = words.c + row * words.c_stride;
    for (int64_t column = 0; column < words.panels * kPanel; column += kLanes) {
      const WordVector sum = hn::NegMulAdd(codes, hn::LoadU(kWords, product.zeros + column),
                                           hn::BitCast(kWords, read(c + column)));
      write(as_element(sum, product.gives_int32), c + column);
    }
  }
}

template <int64_t kRows, int64_t kPanels>
HWY_NOINLINE void multiply_band(const CodeProduct& product, const Band& band, int64_t panel) {
  constexpr int64_t kVectors = kPanels * kPanelVectors;
  const GatheredProduct& words = product.words;
  const gathered::Starts<kRows> windows = gathered::windows_of<kRows>(words, band.row);
  const int64_t b_stride = words.b_stride;
  Registers<Registers<WordVector, kVectors>, kRows> sums;
#pragma GCC unroll 4
  for (int64_t v = 0; v < kVectors; ++v) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row)
      sums[row][v] = hn::LoadU(kWords, product.starts + panel * kPanel + v * kLanes);
  }
  const float* next = band.next + panel * b_stride;
  for (const Segment& segment : words.segments) {
    const float* b = words.b + panel * b_stride + segment.b_offset;
    const int64_t end = segment.a_offset + segment.depth;
#pragma GCC unroll 1
    for (int64_t k = segment.a_offset; k < end; ++k, b += kPanel, next += band.step) {
      Registers<Vector, kVectors> weights;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) weights[v] = read(vector_at<float>(b, b_stride, v));
      if constexpr (kHasDot) {
        for (int64_t p = 0; p < kPanels; ++p)
          __builtin_prefetch(next + p * b_stride, 0, /*to the L2 cache*/ 2);
      }
#pragma GCC unroll 8
      for (int64_t row = 0; row < kRows; ++row) {
        const Vector activations = splat(windows[row][k]);
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v)
          sums[row][v] = pinned(plus_products(sums[row][v], activations, weights[v]));
      }
      keep_until_here(weights);
    }
  }
  const bool stays_whole = product.gives_int32 || product.zeros;
  const int64_t c_stride = words.c_stride;
  float* c = words.c + band.row * c_stride + panel * kPanel;
#pragma GCC unroll 8
  for (int64_t row = 0; row < kRows; ++row, c += c_stride) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) write(as_element(sums[row][v], stays_whole), c + v * kLanes);
  }
}

template <int64_t kPanels, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_band<kRowsLessOne + 1, kPanels>...};
}

template <int64_t kPanels = kTilePanels>
void multiply(const CodeProduct& product) {
  const GatheredProduct& words = product.words;
  if constexpr (kPanels > 1) {
    if (words.panels < kPanels) return multiply<kPanels - 1>(product);
  }
  static constexpr auto kByRowCount = by_row_count<kPanels>(std::make_index_sequence<window_rows(kPanels)>());
  const EvenBands bands(std::ssize(words.rows), window_rows(kPanels));
  int64_t depth = 0;
  for (const Segment& segment : words.segments) depth += segment.depth;
  const int64_t step =
      (bands.fetch_step(words.next_floats * kFloatBytes, depth) + kFloatBytes - 1) / kFloatBytes;
  // A panel stays in the cache while all the rows pass by.
  for (int64_t panel = 0; panel < words.panels; panel += kPanels) {
    Band band{0, words.next, step};
    for (int64_t index = 0; index < bands.count; band.row += bands.height(index++), band.next += depth * step)
      kByRowCount[bands.height(index) - 1](product, band, panel);
  }
  if (product.zeros) take_off_zeros(product);
}

inline constexpr CodeLoops kLoops{
    .code_bytes = sizeof(Code),
    .code_shift = kByteShift,
    .strip_rows = 48,
    .encode_pixels = encode_pixels,
    .widen_quads = widen_quads,
    .multiply = multiply<>,
};

}  // namespace tilefuse::cpu::HWY_NAMESPACE::codes
HWY_AFTER_NAMESPACE();

#endif
