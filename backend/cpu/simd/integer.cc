// Products of weights in quads and activations of 8 bits. Every instruction set gives the same exact sums.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "backend/cpu/simd/primitives.h"
#include "backend/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/integer.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/entries-inl.h"
#include "backend/cpu/simd/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {
namespace {

constexpr bool kHasVnni = HWY_TARGET == HWY_AVX3_DL;
constexpr bool kHasSignedDot = HWY_TARGET == HWY_NEON_BF16;
constexpr bool kHasDot = kHasVnni || kHasSignedDot;

constexpr hn::Repartition<int8_t, Floats> kSignedBytes;
constexpr hn::Repartition<int16_t, Floats> kPairs;

// Each way to multiply takes a step in kParts parts: one vector of weights and one word of activations.

// One instruction adds four products to a 32-bit sum.
template <class Kind>
struct Dot : Kind {
  static constexpr int64_t kParts = 2;
  // Arm's takes signed weights, which only whole bytes have to be shifted into.
  static constexpr int32_t kShift = kHasSignedDot && std::is_same_v<Kind, ByteQuads> ? 0x80 : 0;

  static HWY_INLINE WordVector weights(const std::byte* step, int64_t part) {
    return hn::BitCast(kWords, hn::Xor(Kind::half(step, part), hn::Set(kBytes, kShift)));
  }
  static HWY_INLINE WordVector add(WordVector sum, WordVector weights, WordVector activations) {
    using Weight = std::conditional_t<kHasSignedDot, int8_t, uint8_t>;
    return hn::SumOfMulQuadAccumulate(kWords, hn::BitCast(hn::Repartition<Weight, Floats>(), weights),
                                      hn::BitCast(kSignedBytes, activations), sum);
  }
  static HWY_INLINE WordVector total(WordVector sum) { return sum; }
};

// Nibbles are small enough to sum 32 products in two lanes of 16 bits. FP4's sums may wrap on the way,
// but each lane starts from its own share of the offset, and so ends in range.
template <class Kind>
struct Pairs : Kind {
  static constexpr int64_t kParts = 2;

  static HWY_INLINE WordVector weights(const std::byte* step, int64_t part) {
    return hn::BitCast(kWords, Kind::half(step, part));
  }
  static HWY_INLINE WordVector add(WordVector sum, WordVector weights, WordVector activations) {
    const auto products = hn::SatWidenMulPairwiseAdd(kPairs, hn::BitCast(kBytes, weights),
                                                     hn::BitCast(kSignedBytes, activations));
    return hn::BitCast(kWords, hn::Add(hn::BitCast(kPairs, sum), products));
  }
  static HWY_INLINE WordVector total(WordVector sum) {
    return hn::WidenMulPairwiseAdd(kWords, hn::BitCast(kPairs, sum), hn::Set(kPairs, 1));
  }
};

// Whole bytes would saturate those lanes, so they are multiplied in 16 bits: the even k of a quad, and then
// the odd. The activations are stored in that width and order.
struct Wide : ByteQuads {
  static constexpr int64_t kParts = 4;

  static HWY_INLINE WordVector weights(const std::byte* step, int64_t part) {
    const hn::Repartition<uint16_t, Floats> tag;
    const auto both = hn::BitCast(tag, half(step, part / 2));
    return hn::BitCast(kWords, part % 2 == 0 ? hn::And(both, hn::Set(tag, 0xFF)) : hn::ShiftRight<8>(both));
  }
  static HWY_INLINE WordVector add(WordVector sum, WordVector weights, WordVector activations) {
    return hn::Add(
        sum, hn::WidenMulPairwiseAdd(kWords, hn::BitCast(kPairs, weights), hn::BitCast(kPairs, activations)));
  }
  static HWY_INLINE WordVector total(WordVector sum) { return sum; }
};

struct WidenedNibbles : ByteQuads {};

using ForBytes = std::conditional_t<kHasDot, Dot<ByteQuads>, Wide>;
template <class Kind>
using ForNibbles = std::conditional_t<kHasDot, Dot<Kind>, Pairs<Kind>>;

bool is_wide(ElementType weights) { return !kHasDot && !Quads::of(weights).has_nibbles(); }

// The sums, a row of weights, a broadcast, a product and two constants must fit in the registers.
constexpr int64_t kMostRows = HWY_ARCH_X86 && kLanes == 4 ? 2 : 4;
constexpr int64_t kMostPanels = kLanes == kPanel ? 4 : 1;

template <class T>
HWY_INLINE T fetch(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Method, int64_t kRows, int64_t kPanels>
class GroupSums {
 public:
  static constexpr int64_t kVectors = kPanels * kPanelVectors;
  static constexpr int64_t kActivationBytes = Method::kParts * sizeof(int32_t);  // Of a step.

  HWY_INLINE GroupSums(const std::byte* headers, int64_t a_stride) : headers_(headers), a_stride_(a_stride) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) sums_[row].fill(hn::Set(kWords, header(row).start));
  }

  HWY_INLINE void add_step(const std::byte* a, const std::byte* b, int64_t panel_bytes, int64_t ahead) {
    // Widened weights are in the cache already.
    if constexpr (!std::is_base_of_v<WidenedNibbles, Method>)
      prefetch_step<kPanels, Method::kStepBytes>(b, panel_bytes, ahead);
#pragma GCC unroll 4
    for (int64_t part = 0; part < Method::kParts; ++part) {
      Registers<WordVector, kVectors> weights;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        weights[v] = Method::weights(vector_at<uint32_t>(b, panel_bytes, v), part);
#pragma GCC unroll 8
      for (int64_t row = 0; row < kRows; ++row) {
        const WordVector activations =
            hn::Set(kWords, fetch<int32_t>(a + row * a_stride_ + part * sizeof(int32_t)));
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v)
          sums_[row][v] = pinned(Method::add(sums_[row][v], weights[v], activations));
      }
    }
  }

  HWY_INLINE Vector scaled(int64_t row, int64_t v, Vector column_scales, Vector c) const {
    return add_scaled(Method::total(sums_[row][v]), splat(header(row).scale), column_scales, c);
  }

  // Adds the sums to c, where nothing is left to correct.
  HWY_INLINE void scale_into(float* c, int64_t c_stride, const ScaleCursor<kPanels>& cursor) const {
    Registers<Vector, kVectors> scales;
    for (int64_t v = 0; v < kVectors; ++v) scales[v] = cursor.scale(v);
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row, c += c_stride) {
      const Vector row_scale = splat(header(row).scale);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        accumulate(Method::total(sums_[row][v]), row_scale, scales[v], c + v * kLanes);
    }
  }

  // The same for any product. `column_sums` and `exact` may be null.
  HWY_INLINE void finish(float* c, int64_t c_stride, const ScaleCursor<kPanels>& cursor,
                         const int32_t* column_sums, int32_t* exact) const {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) {
      const GroupHeader& group = header(row);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        const int64_t offset = row * c_stride + v * kLanes;
        WordVector sum = Method::total(sums_[row][v]);
        if (cursor.has_zeros())
          sum = hn::NegMulAdd(hn::ConvertInRangeTo(kWords, cursor.zero(v)), hn::Set(kWords, group.sum), sum);
        if (column_sums)
          sum = hn::NegMulAdd(hn::LoadU(kWords, column_sums + v * kLanes), hn::Set(kWords, group.zero), sum);
        if (exact) {
          hn::StoreU(sum, kWords, exact + offset);
        } else {
          accumulate(sum, splat(group.scale), cursor.scale(v), c + offset);
        }
      }
    }
  }

 private:
  HWY_INLINE const GroupHeader& header(int64_t row) const {
    return *reinterpret_cast<const GroupHeader*>(headers_ + row * a_stride_);
  }

  // The scales go together first: a large one and a small one must not overflow on the way.
  static HWY_INLINE Vector add_scaled(WordVector sum, Vector row_scale, Vector column_scales, Vector c) {
    return hn::MulAdd(hn::ConvertTo(kFloats, sum), hn::Mul(row_scale, column_scales), c);
  }
  static HWY_INLINE void accumulate(WordVector sum, Vector row_scale, Vector column_scales, float* c) {
    write(add_scaled(sum, row_scale, column_scales, read(c)), c);
  }

  const std::byte* headers_;
  int64_t a_stride_;
  Registers<Registers<WordVector, kVectors>, kRows> sums_;
};

// Nearly every quantized model has these groups, and their loop is short enough for its overhead to show.
constexpr int64_t kUsualGroup = 32;

bool has_usual_groups(const IntegerProduct& product) {
  return product.group == kUsualGroup && !product.scales.zeros.data && !product.column_sums && !product.exact;
}

// One row goes through the panels one at a time, which makes them a single stream. It does so little with
// each weight that it must look further ahead.
constexpr int64_t kStreamPrefetchBytes = 4 * kPrefetchBytes;

// For whole, usual groups that each have a scale. Even a sum that passes through memory would slow it.
template <class Method>
void stream_row(const IntegerProduct& product) {
  using Sums = GroupSums<Method, 1, 1>;
  const Scales scales = product.scales;
  for (int64_t panel = 0; panel < product.panels; ++panel) {
    const std::byte* a = product.a;
    const std::byte* b = product.b.data + panel * product.b.panel_bytes;
    const std::byte* end = b + product.depth / kStep * Method::kStepBytes;
    const float* scale = scales.scales.data + panel * scales.scales.panel_stride;
    const std::byte* upcoming = scales.upcoming.data + panel * scales.upcoming.panel_bytes;
    float* c = product.c + panel * kPanel;
    Registers<Vector, kPanelVectors> totals;
    for (int64_t v = 0; v < kPanelVectors; ++v) totals[v] = read(c + v * kLanes);
    for (; b < end; scale += kPanel, upcoming += scales.upcoming_row_bytes) {
      Sums sums(a, 0);
      a += sizeof(GroupHeader);
#pragma GCC unroll 4
      for (int64_t k = 0; k < kUsualGroup; k += kStep, a += Sums::kActivationBytes, b += Method::kStepBytes)
        sums.add_step(a, b, 0, kStreamPrefetchBytes);
      for (int64_t v = 0; v < kPanelVectors; ++v)
        totals[v] = sums.scaled(0, v, read(scale + v * kLanes), totals[v]);
      prefetch_scales<1>(upcoming, 0);
    }
    for (int64_t v = 0; v < kPanelVectors; ++v) write(totals[v], c + v * kLanes);
  }
}

template <class Method, int64_t kRows, int64_t kPanels>
HWY_NOINLINE void multiply_tile(const IntegerProduct& product, int64_t row, int64_t panel) {
  using Sums = GroupSums<Method, kRows, kPanels>;
  const int64_t a_stride = product.a_stride;
  const int64_t c_stride = product.c_stride;
  const int64_t panel_bytes = product.b.panel_bytes;
  const int64_t group = product.group;
  const std::byte* a = product.a + row * a_stride;
  const std::byte* b = product.b.data + panel * panel_bytes;
  const int64_t corner = row * c_stride + panel * kPanel;
  float* c = product.c + corner;
  ScaleCursor<kPanels> cursor(product.scales, panel);
  int64_t left = product.depth;
  const auto distance = [&] {
    if (row > 0) return kPanels * panel_bytes;  // The first rows have fetched these panels.
    return kRows * kPanels == 1 ? kStreamPrefetchBytes
                                : prefetch_distance<kPanels>(left / kStep * Method::kStepBytes, panel_bytes);
  };

  if (has_usual_groups(product)) {
    for (; left >= kUsualGroup; left -= kUsualGroup) {
      Sums sums(a, a_stride);
      a += sizeof(GroupHeader);
      const int64_t ahead = distance();
#pragma GCC unroll 4
      for (int64_t k = 0; k < kUsualGroup; k += kStep, a += Sums::kActivationBytes, b += Method::kStepBytes)
        sums.add_step(a, b, panel_bytes, ahead);
      sums.scale_into(c, c_stride, cursor);
      cursor.advance(kUsualGroup);
    }
  }

  for (int64_t index = 0; left > 0; left -= group, ++index) {
    Sums sums(a, a_stride);
    a += sizeof(GroupHeader);
    const int64_t ahead = distance();
#pragma GCC unroll 1
    for (int64_t k = std::min(left, group); k > 0;
         k -= kStep, a += Sums::kActivationBytes, b += Method::kStepBytes)
      sums.add_step(a, b, panel_bytes, ahead);
    if (!cursor.has_zeros() && !product.column_sums && !product.exact) {
      sums.scale_into(c, c_stride, cursor);
    } else {
      sums.finish(c, c_stride, cursor,
                  product.column_sums ? product.column_sums + index * c_stride + panel * kPanel : nullptr,
                  product.exact ? product.exact + index * product.rows * c_stride + corner : nullptr);
    }
    cursor.advance(group);
  }
}

template <class Method, int64_t kPanels, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_tile<Method, kRowsLessOne + 1, kPanels>...};
}

// A few panels stay in the cache while all the rows pass by.
template <class Method, int64_t kPanels = kMostPanels>
void multiply_panels(const IntegerProduct& product, int64_t panel) {
  constexpr auto kByRowCount = by_row_count<Method, kPanels>(std::make_index_sequence<kMostRows>());
  for (; panel + kPanels <= product.panels; panel += kPanels) {
    for (int64_t row = 0; row < product.rows; row += kMostRows) {
      kByRowCount[std::min(kMostRows, product.rows - row) - 1](product, row, panel);
    }
  }
  if constexpr (kPanels > 1) multiply_panels<Method, 1>(product, panel);
}

template <class Method>
void multiply_with(const IntegerProduct& product) {
  if (product.rows > 1) return multiply_panels<Method>(product, 0);
  const bool streams =
      has_usual_groups(product) && product.scales.block == kUsualGroup && product.depth % kUsualGroup == 0;
  streams ? stream_row<Method>(product) : multiply_panels<Method, 1>(product, 0);
}

template <class Kind>
void widen_as(const std::byte* step, int64_t depth, std::byte* to) {
  for (; depth > 0; depth -= kStep, step += Kind::kStepBytes) {
    prefetch_step<1, Kind::kStepBytes>(step, 0);
    for (int64_t half = 0; half < 2; ++half) {
      for (int64_t v = 0; v < kPanelVectors; ++v, to += sizeof(WordVector)) {
        hn::StoreU(Kind::half(vector_at<uint32_t>(step, 0, v), half), kBytes, reinterpret_cast<uint8_t*>(to));
      }
    }
  }
}

// Activations are encoded in vectors of at most one step.
using StepFloats = hn::CappedTag<float, kStep>;
constexpr StepFloats kStepFloats;
constexpr hn::RebindToSigned<StepFloats> kStepWords;
constexpr int64_t kStepLanes = hn::MaxLanes(kStepFloats);

// Of each two lanes kDistance apart, the first gets their sum and the second their difference.
template <int kDistance>
HWY_INLINE hn::Vec<StepFloats> butterfly(hn::Vec<StepFloats> own, hn::Vec<StepFloats> partner) {
  const auto is_second =
      hn::RebindMask(kStepFloats, hn::TestBit(hn::Iota(kStepWords, 0), hn::Set(kStepWords, kDistance)));
  return hn::MulAdd(own, hn::IfThenElse(is_second, hn::Set(kStepFloats, -1), hn::Set(kStepFloats, 1)),
                    partner);
}

HWY_INLINE hn::Vec<StepFloats> rotate_lanes(hn::Vec<StepFloats> x) {
  x = butterfly<1>(x, hn::Reverse2(kStepFloats, x));
  x = butterfly<2>(x, hn::Per4LaneBlockShuffle<1, 0, 3, 2>(x));
  return kStepLanes > 4 ? butterfly<4>(x, hn::SwapAdjacentBlocks(x)) : x;
}

// NaN if there is one or an infinity. As integers, their bits are above those of every finite magnitude.
HWY_INLINE float largest_magnitude(const float* values, int64_t count) {
  auto largest = hn::Zero(kStepWords);
  int64_t k = 0;
  for (; k + kStepLanes <= count; k += kStepLanes) {
    largest = hn::Max(largest, hn::BitCast(kStepWords, hn::Abs(hn::LoadU(kStepFloats, values + k))));
  }
  if (k < count)
    largest =
        hn::Max(largest, hn::BitCast(kStepWords, hn::Abs(hn::LoadN(kStepFloats, values + k, count - k))));
  const int32_t bits = hn::ReduceMax(kStepWords, largest);
  return bits >= 0x7F800000 ? std::numeric_limits<float>::quiet_NaN() : std::bit_cast<float>(bits);
}

template <bool kIsWide>
HWY_INLINE void store_codes(hn::Vec<decltype(kStepWords)> codes, std::byte* to, int64_t k) {
  using Code = std::conditional_t<kIsWide, int16_t, int8_t>;
  if constexpr (kIsWide) codes = hn::Per4LaneBlockShuffle<3, 1, 2, 0>(codes);
  const hn::Rebind<Code, StepFloats> tag;
  hn::StoreU(hn::DemoteTo(tag, codes), tag, reinterpret_cast<Code*>(to) + k);
}

template <bool kIsWide>
void encode_groups(const float* row, int64_t depth, const RowEncoding encoding, std::byte* to) {
  const Quads quads = Quads::of(encoding.weights);
  const bool has_pairs = !kHasDot && !kIsWide;
  // Unsigned, since the sums of an int32 product may wrap.
  const uint32_t offset =
      quads.offset + encoding.weight_zero - (quads.has_nibbles() ? 0 : Dot<ByteQuads>::kShift);
  const auto in_second_pair = hn::TestBit(hn::Iota(kStepWords, 0), hn::Set(kStepWords, 2));
  const int64_t stride = group_bytes(encoding.group, encoding.weights);

  for (; depth > 0; depth -= encoding.group, row += encoding.group, to += stride) {
    const int64_t count = std::min(depth, encoding.group);
    const float largest = encoding.rounds ? largest_magnitude(row, count) : 1;
    // Dividing first cannot overflow, as a tiny number's reciprocal would.
    const auto divisor = hn::Set(kStepFloats, largest == 0 ? 1 : largest);
    const auto factor = hn::Set(kStepFloats, encoding.rounds ? 127 : encoding.factor);
    const auto shift = hn::Set(kStepFloats, encoding.shift);
    auto sums = hn::Zero(kStepWords);
    for (int64_t k = 0; k < (count + kStep - 1) / kStep * kStep; k += kStepLanes) {
      const size_t present = std::clamp<int64_t>(count - k, 0, kStepLanes);
      const auto x = present == kStepLanes ? hn::LoadU(kStepFloats, row + k)
                                           : hn::LoadNOr(shift, kStepFloats, row + k, present);
      const auto codes = hn::NearestInt(hn::Sub(hn::Mul(hn::Div(x, divisor), factor), shift));
      sums = hn::Add(sums, codes);
      store_codes<kIsWide>(codes, to + sizeof(GroupHeader), k);
    }

    const uint32_t sum = hn::ReduceSum(kStepWords, sums);
    uint32_t start = -offset * sum;
    if (has_pairs) {
      const uint32_t second = hn::ReduceSum(kStepWords, hn::IfThenElseZero(in_second_pair, sums));
      start = (-offset * (sum - second) & 0xFFFF) | -offset * second << 16;
    }
    const float scale = (encoding.rounds ? largest / 127 : 1 / encoding.factor) * quads.unit;
    *reinterpret_cast<GroupHeader*>(to) = {static_cast<int32_t>(start), static_cast<int32_t>(sum), 0, scale};
  }
}

}  // namespace

int64_t group_bytes(int64_t group, ElementType weights) {
  return static_cast<int64_t>(sizeof(GroupHeader)) + group * (is_wide(weights) ? 2 : 1);
}

void rotate_row(const float* from, int64_t depth, float* to) {
  constexpr int64_t kBlock = 32;
  constexpr int64_t kVectors = kBlock / kStepLanes;
  for (; depth >= kBlock; depth -= kBlock, from += kBlock, to += kBlock) {
    Registers<hn::Vec<StepFloats>, kVectors> block;
    for (int64_t v = 0; v < kVectors; ++v) {
      block[v] = rotate_lanes(
          hn::Mul(hn::LoadU(kStepFloats, from + v * kStepLanes), hn::Set(kStepFloats, 1.0F / kBlock)));
    }
#pragma GCC unroll 4
    for (int64_t distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 8
      for (int64_t v = 0; v < kVectors; ++v) {
        if ((v & distance) != 0) continue;
        const auto difference = hn::Sub(block[v], block[v + distance]);
        block[v] = hn::Add(block[v], block[v + distance]);
        block[v + distance] = difference;
      }
    }
    for (int64_t v = 0; v < kVectors; ++v) hn::StoreU(block[v], kStepFloats, to + v * kStepLanes);
  }
  std::memmove(to, from, depth * sizeof(float));
}

void encode_row(const float* row, int64_t depth, const RowEncoding& encoding, std::byte* to) {
  (is_wide(encoding.weights) ? encode_groups<!kHasDot> : encode_groups<false>)(row, depth, encoding, to);
}

void widen_nibbles(const PackedCodes& codes, int64_t depth, std::byte* to) {
  (codes.type == ElementType::kFloat4E2m1 ? widen_as<Fp4Quads> : widen_as<NibbleQuads>)(codes.data, depth,
                                                                                        to);
}

void multiply_integers(const IntegerProduct& product) {
  const auto multiply = !Quads::of(product.b.type).has_nibbles() ? multiply_with<ForBytes>
                        : product.is_b_widened                   ? multiply_with<ForNibbles<WidenedNibbles>>
                        : product.b.type == ElementType::kFloat4E2m1 ? multiply_with<ForNibbles<Fp4Quads>>
                                                                     : multiply_with<ForNibbles<NibbleQuads>>;
  multiply(product);
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
