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

// A reader takes kRun k of some panels, and calls `take(k, v, values)` with the codes' values, less a
// shared zero point. Each vector v gets its k in order.

// Every value of a nibble is a bfloat16, so two tables give its two bytes.
class NibbleReader {
 public:
  static constexpr int64_t kRun = kStep;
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
            NibbleQuads::quad(vector_at<uint32_t>(step, panel_bytes, v), k / 4), by_pairs);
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

template <class Kind>
class ByteReader {
 public:
  static constexpr int64_t kRun = Kind::kRun;
  static constexpr int64_t kStepBytes = Kind::kStepBytes;

  HWY_INLINE ByteReader(ElementType codes, int32_t zero)
      : bias_(splat(static_cast<float>(QuadFormat::of(codes).offset + zero))) {}

  template <int64_t kVectors, class Take>
  HWY_INLINE void read(const std::byte* step, int64_t panel_bytes, Take& take) const {
#pragma GCC unroll 2
    for (int64_t index = 0; index < kRun / 4; ++index) {
      Registers<WordVector, kVectors> quads;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        quads[v] = hn::BitCast(kWords, Kind::quad(vector_at<uint32_t>(step, panel_bytes, v), index));
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v) {
          const auto quad = hn::BitCast(hn::RebindToUnsigned<Floats>(), quads[v]);
          const WordVector shifted = hn::BitCast(kWords, hn::ShiftRightSame(quad, k * 8));
          const WordVector number = k == 3 ? shifted : hn::And(shifted, hn::Set(kWords, 0xFF));
          take(4 * index + k, v, hn::Sub(hn::ConvertTo(kFloats, number), bias_));
        }
      }
    }
  }

 private:
  Vector bias_;
};

template <class Kind>
using QuadReader = std::conditional_t<Kind::kBits == 4, NibbleReader, ByteReader<Kind>>;

template <class Codec>
struct CodeReader {
  using Stored = Codec::Stored;
  static constexpr int64_t kRun = kStep;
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

template <class Reader>
constexpr int64_t kRunBytes = Reader::kRun / kStep * Reader::kStepBytes;

struct Store {
  float* to;
  int64_t left;  // Whole steps, which may end inside a run.

  HWY_INLINE WordVector before_widening(int64_t /*v*/, WordVector pair) const { return pair; }
  HWY_INLINE void operator()(int64_t k, int64_t v, Vector values) const {
    if (k < kStep || k < left) write(values, to + k * kPanel + v * kLanes);
  }
};

template <class Reader>
void unpack_with(const PackedCodes& codes, int64_t depth, float* to) {
  const Reader reader(codes.type, 0);
  Store store{to, (depth + kStep - 1) / kStep * kStep};
  for (const std::byte* run = codes.data; store.left > 0;
       store.left -= Reader::kRun, run += kRunBytes<Reader>, store.to += Reader::kRun * kPanel) {
    reader.template read<kPanelVectors>(run, 0, store);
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
           run.a += Reader::kRun) {
        prefetch_step<kPanels, kRunBytes<Reader>>(b, panel_bytes, ahead);
        reader.template read<kPanels * kPanelVectors>(b, panel_bytes, run);
        b += kRunBytes<Reader>;
        cursor.advance(Reader::kRun);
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

template <class Kind>
void pack_as(const float* numbers, int64_t depth, uint8_t flip, uint32_t* to) {
  constexpr int64_t kRunWords = Kind::kRun * Kind::kBits / 32;
  for (; depth > 0; depth -= Kind::kRun, numbers += Kind::kRun * kPanel, to += kRunWords * kPanel) {
    for (int64_t lane = 0; lane < kPanel; lane += kLanes) {
      Registers<WordVector, kRunWords + 1> words;
      words.fill(hn::Zero(kWords));
#pragma GCC unroll 8
      for (int index = 0; index < Kind::kRun / 4; ++index) {
        WordVector quad = hn::BitCast(kWords, hn::Set(kBytes, flip));
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) {
          const WordVector number =
              hn::ConvertInRangeTo(kWords, read(numbers + (4 * index + k) * kPanel + lane));
          quad = hn::Xor(quad, hn::ShiftLeftSame(number, k * 8));
        }
        const int word = index * Kind::kBits / 8;
        const int shift = index * Kind::kBits % 8;
        const int own = std::min(Kind::kBits, 8 - shift);  // The others go on in the next word.
        words[word] = hn::Or(words[word], hn::ShiftLeftSame(hn::And(quad, Kind::low_bits(own)), shift));
        words[word + 1] = hn::And(hn::ShiftRightSame(quad, own), Kind::low_bits(Kind::kBits - own));
      }
      for (int64_t word = 0; word < kRunWords; ++word)
        hn::StoreU(words[word], kWords, reinterpret_cast<int32_t*>(to + word * kPanel + lane));
    }
  }
}

void pack_quads(const float* numbers, int64_t depth, ElementType codes, uint32_t* to) {
  with_quads(codes, []<class Kind>(Kind) { return pack_as<Kind>; })(numbers, depth,
                                                                    QuadFormat::of(codes).flip, to);
}

void unpack_quads(const PackedCodes& codes, int64_t depth, float* to) {
  with_quads(codes.type, []<class Kind>(Kind) { return unpack_with<QuadReader<Kind>>; })(codes, depth, to);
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
    return with_quads(codes, [&]<class Kind>(Kind) -> PackedMultiply {
      if (!has_zeros) return multiply_packed<QuadReader<Kind>>;
      // No file has codes of the other widths, and the quantizer gives them no zero points.
      if constexpr (Kind::kRun == kStep)
        return multiply_packed<QuadReader<Kind>, Scaling::kByProductAfterZero>;
      return nullptr;
    });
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
