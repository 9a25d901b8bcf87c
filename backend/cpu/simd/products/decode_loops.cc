// Packed weights with float activations. Many rows share a block that is decoded into scratch memory; a few
// decode in registers. Both scale each weight and then multiply, so their bits are the same.
#include "backend/cpu/simd/products/decode_loops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#define TILEFUSE_COMPUTES_ON_BYTES
#include "backend/cpu/simd/targets.h"
#include "ir/minifloat.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/products/decode_loops.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/codecs-inl.h"
#include "backend/cpu/simd/products/quads-inl.h"
#include "backend/cpu/simd/products/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {
namespace {

// A reader takes one step of some panels, and calls `take(k, v, values)` with the codes' values, less a
// shared zero point. Each vector v gets its k in order.

// Every value of a nibble is a bfloat16, so two tables give its two bytes.
class NibbleReader {
 public:
  static constexpr int64_t kStepBytes = NibbleQuads::kStepBytes;

  HWY_INLINE NibbleReader(ElementType codes, int32_t zero, float factor = 1) {
    const ir::Minifloat* minifloat = ir::minifloat_of(codes);
    std::array<uint8_t, 16> low;
    std::array<uint8_t, 16> high;
    for (int nibble = 0; nibble < 16; ++nibble) {
      const float exact = minifloat ? minifloat->decode(nibble)
                                    : static_cast<float>(nibble - QuadFormat::of(codes).offset - zero);
      const float value =
          exact == 0 ? 0 : exact * factor;  // Never -0, which Scaling::kByExponent could not keep.
      low[nibble] = std::bit_cast<uint32_t>(value) >> 16;
      high[nibble] = std::bit_cast<uint32_t>(value) >> 24;
    }
    low_ = hn::LoadDup128(kBytes, low.data());
    high_ = hn::LoadDup128(kBytes, high.data());
  }

  template <int64_t kVectors, class Take>
  HWY_INLINE void read(const std::byte* step, int64_t panel_bytes, Take& take) const {
    // Interleaving the two bytes then leaves each column's lane with two consecutive k.
    const auto by_pairs =
        hn::Dup128VecFromValues(kBytes, 0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
#pragma GCC unroll 1  // Unrolled, it spills.
    for (int64_t k = 0; k < kStep; k += 4) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        const auto nibbles = hn::TableLookupBytes(
            NibbleQuads::half(vector_at<uint32_t>(step, panel_bytes, v), k / 4), by_pairs);
        const auto low = hn::TableLookupBytes(low_, nibbles);
        const auto high = hn::TableLookupBytes(high_, nibbles);
        take_pair(hn::InterleaveLower(kBytes, low, high), k, v, take);
        take_pair(hn::InterleaveUpper(kBytes, low, high), k + 2, v, take);
      }
    }
  }

 private:
  template <class Take>
  static HWY_INLINE void take_pair(hn::Vec<Bytes> halves, int64_t k, int64_t v, Take& take) {
    const WordVector pair = take.before_widening(v, hn::BitCast(kWords, halves));
    take(k, v, hn::BitCast(kFloats, hn::ShiftLeft<16>(pair)));
    take(k + 1, v, hn::BitCast(kFloats, hn::And(pair, hn::Set(kWords, ~0xFFFF))));
  }

  hn::Vec<Bytes> low_;
  hn::Vec<Bytes> high_;
};

class ByteReader {
 public:
  static constexpr int64_t kStepBytes = ByteQuads::kStepBytes;

  HWY_INLINE ByteReader(ElementType codes, int32_t zero)
      : bias_(splat(static_cast<float>(QuadFormat::of(codes).offset + zero))) {}

  template <int64_t kVectors, class Take>
  HWY_INLINE void read(const std::byte* step, int64_t panel_bytes, Take& take) const {
#pragma GCC unroll 8
    for (int k = 0; k < kStep; ++k) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        const auto quad = hn::BitCast(hn::RebindToUnsigned<Floats>(),
                                      ByteQuads::half(vector_at<uint32_t>(step, panel_bytes, v), k / 4));
        const WordVector shifted = hn::BitCast(kWords, hn::ShiftRightSame(quad, k % 4 * 8));
        take(k, v,
             hn::Sub(hn::ConvertTo(kFloats, k % 4 == 3 ? shifted : hn::And(shifted, hn::Set(kWords, 0xFF))),
                     bias_));
      }
    }
  }

 private:
  Vector bias_;
};

template <class Codec>
struct CodeReader {
  using Stored = Codec::Stored;
  static constexpr int64_t kStepBytes = kStep * kPanel * sizeof(Stored);

  HWY_INLINE CodeReader(ElementType /*codes*/, int32_t /*zero*/) {}

  template <int64_t kVectors, class Take>
  HWY_INLINE void read(const std::byte* step, int64_t panel_bytes, Take& take) const {
#pragma GCC unroll 8
    for (int64_t k = 0; k < kStep; ++k) {
#pragma GCC unroll 4
      for (int64_t p = 0; p < kVectors / kPanelVectors; ++p) {
        const Panel panel =
            Codec::decode(reinterpret_cast<const Stored*>(step + p * panel_bytes) + k * kPanel);
        for (int64_t v = 0; v < kPanelVectors; ++v) take(k, p * kPanelVectors + v, panel[v]);
      }
    }
  }
};

struct Store {
  float* to;

  HWY_INLINE WordVector before_widening(int64_t /*v*/, WordVector pair) const { return pair; }
  HWY_INLINE void operator()(int64_t k, int64_t v, Vector values) const {
    write(values, to + k * kPanel + v * kLanes);
  }
};

template <class Reader>
void unpack_with(const PackedCodes& codes, int64_t depth, float* to) {
  const Reader reader(codes.type, 0);
  Store store{to};
  for (const std::byte* step = codes.data; depth > 0;
       depth -= kStep, step += Reader::kStepBytes, store.to += kStep * kPanel) {
    reader.template read<kPanelVectors>(step, 0, store);
  }
}

enum class Scaling {
  kByProduct,
  kByProductAfterZero,
  // The multipliers are what one row runs out of. So MXFP4's values start as large as bfloat16 allows, and a
  // subtraction lowers two exponents at a time. It saturates, which leaves zero alone.
  kByExponent,
};

constexpr int kHighestMxfp4Scale = 125;  // As an exponent: 6 times that power is finite.

struct RaisedMxfp4Reader : NibbleReader {
  HWY_INLINE RaisedMxfp4Reader(ElementType codes, int32_t zero)
      : NibbleReader(codes, zero, ir::minifloats::power_of_two(kHighestMxfp4Scale)) {}
};

template <Scaling kScaling, int64_t kRows, int64_t kPanels>
struct ScaleAndAdd {
  Tile<kRows, kPanels> tile;
  const ScaleCursor<kPanels>& cursor;
  const float* a;
  int64_t a_stride;

  HWY_INLINE WordVector before_widening(int64_t v, WordVector pair) const {
    if constexpr (kScaling != Scaling::kByExponent) return pair;
    const hn::Repartition<uint16_t, Floats> halves;
    return hn::BitCast(kWords,
                       hn::SaturatedSub(hn::BitCast(halves, pair), hn::BitCast(halves, cursor.scale(v))));
  }

  HWY_INLINE void operator()(int64_t k, int64_t v, Vector values) {
    if constexpr (kScaling == Scaling::kByProductAfterZero) values = hn::Sub(values, cursor.zero(v));
    if constexpr (kScaling != Scaling::kByExponent) values = hn::Mul(values, cursor.scale(v));
    tile.add(a + k, a_stride, v, values);
  }
};

// Each sum waits for the last one, so the multipliers need at least four in flight.
template <int64_t kRows>
constexpr int64_t kFewRowPanels = std::max<int64_t>(4 / kRows / kPanelVectors, 1);

template <class Reader, Scaling kScaling, int64_t kRows, int64_t kPanels = kFewRowPanels<kRows>>
HWY_NOINLINE void multiply_few(const Product& product, const PackedCodes& codes, const Scales& scales,
                               int64_t panel) {
  const Reader reader(codes.type, kScaling == Scaling::kByProductAfterZero ? 0 : scales.shared_zero);
  const int64_t panel_bytes = codes.panel_bytes;
  for (; panel + kPanels <= product.panels; panel += kPanels) {
    const std::byte* b = codes.data + panel * panel_bytes;
    ScaleCursor<kPanels> cursor(scales, panel);
    for (int64_t done = 0; done < product.depth; done += kSumLength) {
      ScaleAndAdd<kScaling, kRows, kPanels> run{{}, cursor, product.a + done, product.a_stride};
      const int64_t ahead =
          prefetch_distance<kPanels>((product.depth - done) / kStep * Reader::kStepBytes, panel_bytes);
      for (const float* end = run.a + std::min(kSumLength, product.depth - done); run.a != end;
           run.a += kStep) {
        prefetch_step<kPanels, Reader::kStepBytes>(b, panel_bytes, ahead);
        reader.template read<kPanels * kPanelVectors>(b, panel_bytes, run);
        b += Reader::kStepBytes;
        cursor.advance(kStep);
      }
      run.tile.store(product.c + panel * kPanel, product.c_stride, product.accumulate || done > 0);
    }
  }
  if constexpr (kPanels > 1) {
    if (panel < product.panels) multiply_few<Reader, kScaling, kRows, 1>(product, codes, scales, panel);
  }
}

template <class Reader, Scaling kScaling = Scaling::kByProduct>
void multiply_packed(const Product& product, const PackedCodes& codes, const Scales& scales) {
  static_assert(kFewRows == 4);
  constexpr std::array kByRowCount{multiply_few<Reader, kScaling, 1>, multiply_few<Reader, kScaling, 2>,
                                   multiply_few<Reader, kScaling, 3>, multiply_few<Reader, kScaling, 4>};
  kByRowCount[product.rows - 1](product, codes, scales, 0);
}

void pack_quads(const float* numbers, int64_t depth, ElementType codes, uint32_t* to) {
  const QuadFormat quads = QuadFormat::of(codes);
  const WordVector flip =
      hn::Set(kWords, static_cast<int32_t>(quads.flip * (quads.has_nibbles() ? 0x11111111U : 0x01010101U)));
  for (; depth > 0; depth -= kStep, numbers += kStep * kPanel, to += kStep / quads.depth_per_word * kPanel) {
    for (int64_t lane = 0; lane < kPanel; lane += kLanes) {
      Registers<WordVector, 2> halves;
      halves.fill(hn::Zero(kWords));
#pragma GCC unroll 8
      for (int k = 0; k < kStep; ++k) {
        const WordVector number = hn::ConvertInRangeTo(kWords, read(numbers + k * kPanel + lane));
        halves[k / 4] = hn::Or(halves[k / 4], hn::ShiftLeftSame(number, k % 4 * 8));
      }
      auto* words = reinterpret_cast<int32_t*>(to + lane);
      if (quads.has_nibbles()) {
        hn::StoreU(hn::Xor(hn::Or(halves[0], hn::ShiftLeft<4>(halves[1])), flip), kWords, words);
      } else {
        hn::StoreU(hn::Xor(halves[0], flip), kWords, words);
        hn::StoreU(hn::Xor(halves[1], flip), kWords, words + kPanel);
      }
    }
  }
}

void unpack_quads(const PackedCodes& codes, int64_t depth, float* to) {
  (QuadFormat::of(codes.type).has_nibbles() ? unpack_with<NibbleReader> : unpack_with<ByteReader>)(codes,
                                                                                                   depth, to);
}

void apply_scales(float* values, int64_t rows, int64_t padded_columns, int64_t stride, const Scales& scales) {
  const Vector shared_zero = splat(static_cast<float>(scales.shared_zero));
  for (int64_t offset = 0, count = scales.left_in_first_block; rows > 0; offset += scales.row_stride) {
    count = std::min(count, rows);
    for (int64_t column = 0; column < padded_columns; column += kPanel) {
      const Panel scale = Native<float>::decode(scales.scales.data + offset + column);
      Panel zero;
      zero.fill(shared_zero);
      if (scales.zeros.data) zero = Native<float>::decode(scales.zeros.data + offset + column);
      float* value = values + column;
      for (int64_t row = 0; row < count; ++row, value += stride) {
        for (int64_t v = 0; v < kPanelVectors; ++v) {
          write(hn::Mul(hn::Sub(read(value + v * kLanes), zero[v]), scale[v]), value + v * kLanes);
        }
      }
    }
    values += count * stride;
    rows -= std::exchange(count, scales.block);
  }
}

bool load_exponent_drops(const std::byte* e8m0, int64_t count, float* to) {
  constexpr int kHighestCode = 127 + kHighestMxfp4Scale;
  constexpr int kLowestCode = 2;  // Half of any lower power is subnormal.
  const hn::RebindToUnsigned<Floats> drops;
  auto deepest = hn::Zero(drops);
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto codes = hn::LoadU(hn::Rebind<uint8_t, Floats>(), reinterpret_cast<const uint8_t*>(e8m0) + i);
    const auto drop =
        hn::Sub(hn::Set(drops, kHighestCode), hn::PromoteTo(drops, codes));  // A higher code wraps.
    deepest = hn::Max(deepest, drop);
    write(hn::BitCast(kFloats, hn::Or(hn::ShiftLeft<7>(drop), hn::ShiftLeft<23>(drop))), to + i);
  }
  return hn::ReduceMax(drops, deepest) <= kHighestCode - kLowestCode;
}

void multiply_mxfp4_row(const Product& product, const PackedCodes& codes, const Scales& drops) {
  multiply_few<RaisedMxfp4Reader, Scaling::kByExponent, 1>(product, codes, drops, 0);
}

PackedMultiply find_packed_multiply(ElementType codes, bool has_zeros) {
  if (ir::has_integer_products(codes)) {
    if (QuadFormat::of(codes).has_nibbles())
      return has_zeros ? multiply_packed<NibbleReader, Scaling::kByProductAfterZero>
                       : multiply_packed<NibbleReader>;
    return has_zeros ? multiply_packed<ByteReader, Scaling::kByProductAfterZero>
                     : multiply_packed<ByteReader>;
  }
  if (has_zeros) return nullptr;
  switch (codes) {
    using enum ElementType;
    case kFloat16: return multiply_packed<CodeReader<Native<hwy::float16_t>>>;
    case kBfloat16: return multiply_packed<CodeReader<Native<hwy::bfloat16_t>>>;
    case kFloat8E4m3fn: return multiply_packed<CodeReader<E4m3>>;
    case kFloat8E5m2: return multiply_packed<CodeReader<E5m2>>;
    case kHifloat8: return multiply_packed<CodeReader<Hifloat8>>;
    default: return nullptr;
  }
}

constexpr DecodeLoops kLoops{
    .pack_quads = pack_quads,
    .unpack_quads = unpack_quads,
    .apply_scales = apply_scales,
    .find_packed_multiply = find_packed_multiply,
    .load_exponent_drops = load_exponent_drops,
    .multiply_mxfp4_row = multiply_mxfp4_row,
};

}  // namespace
}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tilefuse::cpu {

Variants<DecodeLoops> decode_variants() { return {HWY_VISIT_TARGETS(TILEFUSE_VARIANT)}; }

}  // namespace tilefuse::cpu
#endif
