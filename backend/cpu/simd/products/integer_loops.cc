// Products of weights in quads and activations of 8 bits. Every instruction set gives the same exact sums.
#include "backend/cpu/simd/products/integer_loops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#define TILEFUSE_COMPUTES_ON_BYTES
#include "backend/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/products/integer_loops.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/codecs-inl.h"
#include "backend/cpu/simd/products/encode-inl.h"
#include "backend/cpu/simd/products/quads-inl.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Repartition<int8_t, Floats> kSignedBytes;
constexpr hn::Repartition<int16_t, Floats> kPairs;

// Each way to multiply takes a step in kParts parts: one vector of weights and one word of activations. Parts
// are counted on through the later steps.

// One instruction adds four products to a 32-bit sum.
template <class Kind, int32_t kShift>
struct Dot : Kind {
  static constexpr int64_t kParts = 2;

  static HWY_INLINE WordVector weights(const std::byte* step, int64_t part) {
    return hn::BitCast(kWords, hn::Xor(Kind::quad(step, part), hn::Set(kBytes, kShift)));
  }
  static HWY_INLINE WordVector add(WordVector sum, WordVector weights, WordVector activations) {
    return plus_dots(sum, weights, activations);
  }
  static HWY_INLINE WordVector total(WordVector sum) { return sum; }
};

// Nibbles are small enough to sum 32 products in two lanes of 16 bits. FP4's sums may wrap on the way,
// but each lane starts from its own share of the offset, and so ends in range.
template <class Kind>
struct Pairs : Kind {
  static constexpr int64_t kParts = 2;

  static HWY_INLINE WordVector weights(const std::byte* step, int64_t part) {
    return hn::BitCast(kWords, Kind::quad(step, part));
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

// Wider codes would saturate those lanes, so they are multiplied in 16 bits: the even k of a quad, and then
// the odd. The activations are stored in that width and order.
template <class Kind>
struct Wide : Kind {
  static constexpr int64_t kParts = 4;

  static HWY_INLINE WordVector weights(const std::byte* step, int64_t part) {
    const hn::Repartition<uint16_t, Floats> tag;
    const auto both = hn::BitCast(tag, Kind::quad(step, part / 2));
    return hn::BitCast(kWords, part % 2 == 0 ? hn::And(both, hn::Set(tag, 0xFF)) : hn::ShiftRight<8>(both));
  }
  static HWY_INLINE WordVector add(WordVector sum, WordVector weights, WordVector activations) {
    return hn::Add(
        sum, hn::WidenMulPairwiseAdd(kWords, hn::BitCast(kPairs, weights), hn::BitCast(kPairs, activations)));
  }
  static HWY_INLINE WordVector total(WordVector sum) { return sum; }
};

struct WidenedNibbles : ByteQuads {};

template <class Kind>
using ForBytes = std::conditional_t<kHasDot, Dot<Kind, kByteShift>, Wide<Kind>>;
template <class Kind>
using ForNibbles = std::conditional_t<kHasDot, Dot<Kind, 0>, Pairs<Kind>>;

// The sums, a row of weights, a broadcast and a product must fit in the registers. AVX-512's have room for
// the scaled totals too.
constexpr int64_t kMostRows = kLanes > 4 ? 6 : HWY_ARCH_X86 ? 2 : 4;
constexpr int64_t kMostPanels = kLanes == kPanel ? 2 : 1;

template <class T>
HWY_INLINE T fetch(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

constexpr int64_t kUsualSteps = kUsualGroup / kStep;

template <class Method, int64_t kRows, int64_t kPanels>
class GroupSums {
 public:
  static constexpr int64_t kVectors = kPanels * kPanelVectors;
  static constexpr int64_t kActivationBytes = Method::kParts * sizeof(int32_t);  // Of a step.

  HWY_INLINE GroupSums(const std::byte* headers, int64_t a_stride) : headers_(headers), a_stride_(a_stride) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) sums_[row].fill(hn::Set(kWords, header(row).start));
  }

  // These two move a and b past what they read.
  static HWY_INLINE GroupSums of_usual_group(const std::byte*& a, int64_t a_stride, const std::byte*& b,
                                             int64_t panel_bytes) {
    GroupSums sums(a, a_stride);
    a += sizeof(GroupHeader);
    sums.add_usual_steps(a, b, panel_bytes);
    return sums;
  }
  HWY_INLINE void add_usual_steps(const std::byte*& a, const std::byte*& b, int64_t panel_bytes) {
#pragma GCC unroll 4
    for (int64_t step = 0; step < kUsualSteps; ++step, a += kActivationBytes)
      add_step(a, b, panel_bytes, step);
    b += kUsualSteps * Method::kStepBytes;
  }

  // The weights are those of so many steps after b.
  HWY_INLINE void add_step(const std::byte* a, const std::byte* b, int64_t panel_bytes, int64_t step = 0) {
#pragma GCC unroll 4
    for (int64_t part = 0; part < Method::kParts; ++part) {
      Registers<WordVector, kVectors> weights;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        weights[v] = Method::weights(vector_at<uint32_t>(b, panel_bytes, v), step * Method::kParts + part);
#pragma GCC unroll 8
      for (int64_t row = 0; row < kRows; ++row) {
        const WordVector activations =
            hn::Set(kWords, fetch<int32_t>(a + row * a_stride_ + part * sizeof(int32_t)));
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v)
          sums_[row][v] = pinned(Method::add(sums_[row][v], weights[v], activations));
      }
      if constexpr (kHasDot) keep_until_here(weights);
    }
  }

  // Adds the sums to the totals, where nothing is left to correct.
  HWY_INLINE void scale_into(Tile<kRows, kPanels>& totals, const float* scales, int64_t panel_stride) const {
    Registers<Vector, kVectors> columns;
    for (int64_t v = 0; v < kVectors; ++v) columns[v] = read(vector_at<float>(scales, panel_stride, v));
    scale_into(totals, columns);
  }
  HWY_INLINE void scale_into(Tile<kRows, kPanels>& totals, const Registers<Vector, kVectors>& columns) const {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) {
      const Vector row_scale = splat(header(row).scale);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        totals.add_at(row, v, to_float(Method::total(sums_[row][v])), hn::Mul(row_scale, columns[v]));
    }
  }

  // The same for any product, with the totals in c. `column_sums` and `exact` may be null.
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
          // The scales go together first: a large one and a small one must not overflow on the way.
          const Vector scale = hn::Mul(splat(group.scale), cursor.scale(v));
          write(hn::MulAdd(to_float(sum), scale, read(c + offset)), c + offset);
        }
      }
    }
  }

 private:
  HWY_INLINE const GroupHeader& header(int64_t row) const {
    return *reinterpret_cast<const GroupHeader*>(headers_ + row * a_stride_);
  }

  static HWY_INLINE Vector to_float(WordVector sum) { return hn::ConvertTo(kFloats, sum); }

  const std::byte* headers_;
  int64_t a_stride_;
  Registers<Registers<WordVector, kVectors>, kRows> sums_;
};

bool needs_correction(const IntegerProduct& product) {
  return product.scales.zeros.data || product.column_sums || product.exact;
}

// One row goes through each half of the panels in order, which makes two long streams. It does so little with
// each weight that it must look further ahead.
constexpr int64_t kStreamPrefetchBytes = 2 * kPrefetchBytes;

// It decodes the scales as it goes: a pause to convert them, or a sum that passed through memory, would slow
// the stream.
template <class Method, class Codec, int64_t kStreams>
HWY_INLINE void stream_panels(const IntegerProduct& product, const PackedCodes& scales, int64_t first,
                              int64_t apart) {
  using Sums = GroupSums<Method, 1, 1>;
  using Scale = Codec::Stored;
  constexpr int64_t kGroupBytes = kUsualSteps * Method::kStepBytes;
  constexpr int64_t kGroupsAhead = kStreamPrefetchBytes / kStreams / kGroupBytes;
  const std::byte* a = product.a;
  const std::byte* b = product.b.data + first * product.b.panel_bytes;
  const std::byte* end = b + product.depth / kStep * Method::kStepBytes;
  const auto* scale = reinterpret_cast<const Scale*>(scales.data + first * scales.panel_bytes);
  const int64_t b_apart = apart * product.b.panel_bytes;
  const int64_t scales_apart = apart * scales.panel_bytes / int64_t{sizeof(Scale)};
  // From here on, what lies ahead of a stream is its half of the next product, which most likely follows.
  const std::byte* turn = product.b.data + b_apart - kGroupsAhead * kGroupBytes;
  Registers<Tile<1, 1>, kStreams> totals;
  for (int64_t stream = 0; stream < kStreams && product.accumulate; ++stream)
    totals[stream].load(product.c + (first + stream * apart) * kPanel, 0);
  for (; b < end; scale += kPanel, b += kGroupBytes) {
    const std::byte* group = a;
    const int64_t skipped = b >= turn ? 1 : 0;
#pragma GCC unroll 2
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      const std::byte* own = b + stream * b_apart;
      prefetch_step<1, kGroupBytes>(own, 0, skipped * b_apart + kGroupsAhead * kGroupBytes);
      __builtin_prefetch(scale + (stream + skipped) * scales_apart + kGroupsAhead * kPanel);
      a = group;
      Sums::of_usual_group(a, 0, own, 0)
          .scale_into(totals[stream], Codec::decode(scale + stream * scales_apart));
    }
  }
  for (int64_t stream = 0; stream < kStreams; ++stream) {
    const int64_t panel = first + stream * apart;
    totals[stream].finish(product.post_ops, 0, panel, product.c + panel * kPanel, 0);
  }
}

template <class Method, class Codec>
void stream_row(const IntegerProduct& product, const PackedCodes& scales) {
  const int64_t half = product.panels / 2;
  for (int64_t panel = 0; panel < half; ++panel)
    stream_panels<Method, Codec, 2>(product, scales, panel, half);
  if (product.panels % 2 == 1) stream_panels<Method, Codec, 1>(product, scales, 2 * half, 0);
}

template <class Method>
RowStream find_stream_with(ElementType scales) {
  switch (scales) {
    using enum ElementType;
    case kFloat32: return stream_row<Method, Native<float>>;
    case kFloat16: return stream_row<Method, Native<hwy::float16_t>>;
    case kBfloat16: return stream_row<Method, Native<hwy::bfloat16_t>>;
    case kFloat8E8m0: return stream_row<Method, E8m0>;
    default: return nullptr;
  }
}

// A product's rows are shared out between bands. Each fetches its part of the weights that come next.
struct Band {
  int64_t row;
  const std::byte* next;
  int64_t step;  // For each kUsualGroup values of k.
};

// The lines of each panel that a band can fetch for each of those. Nibbles that are not widened have few
// bands.
template <class Method>
constexpr int64_t kNextLines = Method::kBits == 4 ? 2 : 1;

// Where a tile has got to along k.
template <class Method, int64_t kRows, int64_t kPanels>
class GroupReader {
 public:
  using Sums = GroupSums<Method, kRows, kPanels>;

  HWY_INLINE GroupReader(const IntegerProduct& product, const Band& band, int64_t panel)
      : a_(product.a + band.row * product.a_stride),
        a_stride_(product.a_stride),
        b_(product.b.data + panel * product.b.panel_bytes),
        b_stride_(product.b.panel_bytes),
        next_(band.next + panel * product.next.panel_bytes),
        next_stride_(product.next.panel_bytes),
        next_step_(band.step),
        is_first_reader_(band.row == 0 && !product.is_b_widened),
        left_(product.depth) {}

  HWY_INLINE int64_t left() const { return left_; }

  HWY_INLINE Sums sum_usual_group() {
    prefetch();
    left_ -= kUsualGroup;
    return Sums::of_usual_group(a_, a_stride_, b_, b_stride_);
  }

  HWY_INLINE Sums sum_group(int64_t group) {
    Sums sums(a_, a_stride_);
    a_ += sizeof(GroupHeader);
    int64_t k = std::min(left_, group);
    if constexpr (std::is_same_v<Method, ForBytes<ByteQuads>>) {  // Only their groups can be longer.
#pragma GCC unroll 1
      for (; k >= kUsualGroup; k -= kUsualGroup, left_ -= kUsualGroup) {
        prefetch();
        sums.add_usual_steps(a_, b_, b_stride_);
      }
    }
#pragma GCC unroll 1
    for (; k > 0; k -= kStep, left_ -= kStep) {
      if constexpr (kIsStream) {
        prefetch_step<1, Method::kStepBytes>(b_, 0, kStreamPrefetchBytes);
      } else if (left_ % kUsualGroup == 0) {
        prefetch();
      }
      sums.add_step(a_, b_, b_stride_);
      a_ += Sums::kActivationBytes;
      b_ += Method::kStepBytes;
    }
    return sums;
  }

 private:
  static constexpr bool kIsStream = kRows * kPanels == 1;

  // Once for each kUsualGroup values of k.
  HWY_INLINE void prefetch() {
    constexpr int64_t kGroupBytes = kUsualSteps * Method::kStepBytes;
    if constexpr (kIsStream) return prefetch_step<1, kGroupBytes>(b_, 0, kStreamPrefetchBytes);
    if (is_first_reader_) {
      prefetch_step<kPanels, kGroupBytes>(
          b_, b_stride_, prefetch_distance<kPanels>(left_ / kStep * Method::kStepBytes, b_stride_));
    }
    for (int64_t line = 0; line < kNextLines<Method>; ++line) {
      for (int64_t p = 0; p < kPanels; ++p)
        __builtin_prefetch(next_ + p * next_stride_ + line * kWordRowBytes, 0, /*to the L2 cache*/ 2);
    }
    next_ += next_step_;
  }

  const std::byte* a_;
  int64_t a_stride_;
  const std::byte* b_;
  int64_t b_stride_;
  const std::byte* next_;
  int64_t next_stride_;
  int64_t next_step_;
  bool is_first_reader_;
  int64_t left_;
};

template <class Method, int64_t kRows, int64_t kPanels>
HWY_NOINLINE void multiply_tile(const IntegerProduct& product, const Band& band, int64_t panel) {
  GroupReader<Method, kRows, kPanels> reader(product, band, panel);
  ScaleCursor<kPanels> cursor(product.scales, panel);
  const int64_t group = product.group;
  const int64_t c_stride = product.c_stride;
  const int64_t corner = band.row * c_stride + panel * kPanel;
  float* c = product.c + corner;

  Tile<kRows, kPanels> totals;
  if (product.accumulate && !product.exact) totals.load(c, c_stride);
  if (needs_correction(product)) {
    if (!product.exact) totals.store(c, c_stride, /*accumulate=*/false);
    for (int64_t index = 0; reader.left() > 0; ++index, cursor.advance(group)) {
      reader.sum_group(group).finish(
          c, c_stride, cursor,
          product.column_sums ? product.column_sums + index * c_stride + panel * kPanel : nullptr,
          product.exact ? product.exact + index * product.rows * c_stride + corner : nullptr);
    }
    if (product.exact) return;
    totals.load(c, c_stride);
  } else {
    const int64_t scales_stride = product.scales.scales.panel_stride;
    for (; group == kUsualGroup && reader.left() >= kUsualGroup; cursor.advance(kUsualGroup))
      reader.sum_usual_group().scale_into(totals, cursor.scales(), scales_stride);
    for (; reader.left() > 0; cursor.advance(group))
      reader.sum_group(group).scale_into(totals, cursor.scales(), scales_stride);
  }
  totals.finish(product.post_ops, band.row, panel, c, c_stride);
}

template <class Method, int64_t kPanels, size_t... kRowsLessOne>
constexpr auto by_row_count(std::index_sequence<kRowsLessOne...> /*unused*/) {
  return std::array{multiply_tile<Method, kRowsLessOne + 1, kPanels>...};
}

// A few panels stay in the cache while all the rows pass by.
template <class Method, int64_t kPanels = kMostPanels>
void multiply_panels(const IntegerProduct& product, int64_t panel) {
  static constexpr auto kByRowCount = by_row_count<Method, kPanels>(std::make_index_sequence<kMostRows>());
  const EvenBands bands(product.rows, kMostRows);
  const int64_t turns = product.depth / kUsualGroup;
  const int64_t step = kNextLines<Method> * bands.fetch_step(product.next_bytes, kNextLines<Method> * turns);
  for (; panel + kPanels <= product.panels; panel += kPanels) {
    Band band{0, product.next.data, step};
    for (int64_t index = 0; index < bands.count; band.row += bands.height(index++), band.next += turns * step)
      kByRowCount[bands.height(index) - 1](product, band, panel);
  }
  if constexpr (kPanels > 1) multiply_panels<Method, 1>(product, panel);
}

template <class Method>
void multiply_with(const IntegerProduct& product) {
  // One panel would leave the column sums waiting for each other, and their weights are in the cache.
  product.rows > 1 || product.exact ? multiply_panels<Method>(product, 0)
                                    : multiply_panels<Method, 1>(product, 0);
}

template <class Kind>
void widen_as(const std::byte* run, int64_t depth, std::byte* to) {
  constexpr int64_t kRunBytes = Kind::kRun / kStep * Kind::kStepBytes;
  for (; depth > 0; depth -= Kind::kRun, run += kRunBytes) {
    prefetch_step<1, kRunBytes>(run, 0);
#pragma GCC unroll 8
    for (int64_t index = 0; index < Kind::kRun / 4; ++index) {
      if (index / 2 * kStep >= depth) break;
      for (int64_t v = 0; v < kPanelVectors; ++v, to += sizeof(WordVector))
        hn::StoreU(Kind::quad(vector_at<uint32_t>(run, 0, v), index), kBytes, reinterpret_cast<uint8_t*>(to));
    }
  }
}

void widen_quads(const PackedCodes& codes, int64_t depth, std::byte* to) {
  if (codes.type == ElementType::kFloat4E2m1) return widen_as<Fp4Quads>(codes.data, depth, to);
  with_quads(codes.type, []<class Kind>(Kind) { return widen_as<Kind>; })(codes.data, depth, to);
}

RowStream find_row_stream(ElementType codes, ElementType scales) {
  if (codes == ElementType::kFloat4E2m1) return find_stream_with<ForNibbles<Fp4Quads>>(scales);
  return with_quads(codes, []<class Kind>(Kind) {
    return find_stream_with<std::conditional_t<Kind::kBits <= 4, ForNibbles<Kind>, ForBytes<Kind>>>;
  })(scales);
}

void multiply(const IntegerProduct& product) {
  const auto chosen = !QuadFormat::of(product.b.type).fits_nibbles() ? multiply_with<ForBytes<ByteQuads>>
                      : product.is_b_widened                       ? multiply_with<ForNibbles<WidenedNibbles>>
                      : product.b.type == ElementType::kFloat4E2m1 ? multiply_with<ForNibbles<Fp4Quads>>
                                                                   : multiply_with<ForNibbles<NibbleQuads>>;
  chosen(product);
}

constexpr IntegerLoops kLoops{
    .tile_rows = kMostRows,
    .rows_to_widen = kHasDot ? 12 : 28,
    .group_bytes = group_bytes,
    .rotate_row = rotate_row,
    .encode_row = encode_row,
    .widen_quads = widen_quads,
    .find_row_stream = find_row_stream,
    .multiply = multiply,
};

}  // namespace
}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tilefuse::cpu {

Variants<IntegerLoops> integer_variants() { return {HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}; }

}  // namespace tilefuse::cpu
#endif
