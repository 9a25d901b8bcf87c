// Packed weights with float activations. Many rows share a block that is decoded into scratch memory; a few
// decode in registers. Both scale each weight and then multiply, so their bits are the same.
#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/simd/primitives.h"
#include "backend/cpu/simd/targets.h"
#include "ir/minifloat.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/decode.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/codecs-inl.h"
#include "backend/cpu/simd/entries-inl.h"
#include "backend/cpu/simd/quads-inl.h"
#include "backend/cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {
namespace {

// A reader gives a panel's code values, less a shared zero point, for each k of a step.
template <class Kind>
class QuadReader {
 public:
  static constexpr int64_t kStepBytes = Kind::kStepBytes;

  HWY_INLINE QuadReader(ElementType codes, int32_t zero)
      : bias_(splat(static_cast<float>(Quads::of(codes).offset) * Quads::of(codes).unit +
                    static_cast<float>(zero))) {}

  HWY_INLINE Panel read(const std::byte* step, int64_t k) const {
    Panel panel;
    for (int64_t v = 0; v < kPanelVectors; ++v) {
      const auto quad =
          hn::BitCast(hn::RebindToUnsigned<Floats>(), Kind::half(vector_at<uint32_t>(step, 0, v), k / 4));
      const WordVector shifted = hn::BitCast(kWords, hn::ShiftRightSame(quad, static_cast<int>(k % 4 * 8)));
      const Vector number = hn::ConvertTo(kFloats, hn::And(shifted, hn::Set(kWords, 0xFF)));
      panel[v] =
          std::is_same_v<Kind, Fp4Quads> ? hn::MulSub(number, splat(0.5F), bias_) : hn::Sub(number, bias_);
    }
    return panel;
  }

 private:
  Vector bias_;
};

template <class Codec>
struct CodeReader {
  using Stored = typename Codec::Stored;
  static constexpr int64_t kStepBytes = kStep * kPanel * sizeof(Stored);

  HWY_INLINE CodeReader(ElementType /*codes*/, int32_t /*zero*/) {}

  HWY_INLINE Panel read(const std::byte* step, int64_t k) const {
    return Codec::decode(reinterpret_cast<const Stored*>(step) + k * kPanel);
  }
};

template <class Kind>
void unpack_as(const PackedCodes& codes, int64_t depth, float* to) {
  const QuadReader<Kind> reader(codes.type, 0);
  const std::byte* step = codes.data;
  for (; depth > 0; depth -= kStep, step += Kind::kStepBytes) {
#pragma GCC unroll 8
    for (int64_t k = 0; k < kStep; ++k, to += kPanel) {
      const Panel panel = reader.read(step, k);
      for (int64_t v = 0; v < kPanelVectors; ++v) write(panel[v], to + v * kLanes);
    }
  }
}

// Each sum waits for the last one, so the multipliers need at least four in flight.
template <int64_t kRows>
constexpr int64_t kFewRowPanels = std::max<int64_t>(4 / kRows / kPanelVectors, 1);

template <class Reader, bool kHasZeros, int64_t kRows, int64_t kPanels = kFewRowPanels<kRows>>
HWY_NOINLINE void multiply_few(const Product& product, const PackedCodes& codes, const Scales& scales,
                               int64_t panel) {
  const Reader reader(codes.type, kHasZeros ? 0 : scales.shared_zero);
  const int64_t panel_bytes = codes.panel_bytes;
  for (; panel + kPanels <= product.panels; panel += kPanels) {
    const float* a = product.a;
    const std::byte* b = codes.data + panel * panel_bytes;
    ScaleCursor cursor(scales, panel);
    for (int64_t done = 0; done < product.depth; done += kSumLength) {
      Tile<kRows, kPanels> tile;
      for (int64_t left = std::min(kSumLength, product.depth - done); left > 0; left -= kStep) {
        for (int64_t p = 0; p < kPanels; ++p) {
          for (int64_t line = 0; line < Reader::kStepBytes; line += kWordRowBytes)
            prefetch_weights(b + p * panel_bytes + line);
        }
#pragma GCC unroll 8
        for (int64_t k = 0; k < kStep; ++k) {
          std::array<Vector, kPanels * kPanelVectors> weights;
#pragma GCC unroll 4
          for (int64_t v = 0; v < kPanels * kPanelVectors; ++v) {
            const Vector code = reader.read(b + v / kPanelVectors * panel_bytes, k)[v % kPanelVectors];
            weights[v] = hn::Mul(kHasZeros ? hn::Sub(code, cursor.zero(v)) : code, cursor.scale(v));
          }
          tile.add(a + k, product.a_stride, weights);
        }
        a += kStep;
        b += Reader::kStepBytes;
        cursor.advance(kStep);
      }
      tile.store(product.c + panel * kPanel, product.c_stride, product.accumulate || done > 0);
    }
  }
  if constexpr (kPanels > 1) {
    if (panel < product.panels) multiply_few<Reader, kHasZeros, kRows, 1>(product, codes, scales, panel);
  }
}

template <class Reader, bool kHasZeros = false>
void multiply_packed(const Product& product, const PackedCodes& codes, const Scales& scales) {
  static_assert(kFewRows == 4);
  constexpr std::array kByRowCount{multiply_few<Reader, kHasZeros, 1>, multiply_few<Reader, kHasZeros, 2>,
                                   multiply_few<Reader, kHasZeros, 3>, multiply_few<Reader, kHasZeros, 4>};
  kByRowCount[product.rows - 1](product, codes, scales, 0);
}

}  // namespace

void pack_quads(const float* numbers, int64_t depth, ElementType codes, uint32_t* to) {
  const Quads quads = Quads::of(codes);
  const WordVector flip =
      hn::Set(kWords, static_cast<int32_t>(quads.flip * (quads.has_nibbles() ? 0x11111111U : 0x01010101U)));
  for (; depth > 0; depth -= kStep, numbers += kStep * kPanel, to += kStep / quads.depth_per_word * kPanel) {
    for (int64_t lane = 0; lane < kPanel; lane += kLanes) {
      std::array halves{hn::Zero(kWords), hn::Zero(kWords)};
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
  for_quads_of(codes.type, unpack_as<ByteQuads>, unpack_as<NibbleQuads>, unpack_as<Fp4Quads>)(codes, depth,
                                                                                              to);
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

PackedMultiply find_packed_multiply(ElementType codes, bool has_zeros) {
  if (ir::has_integer_products(codes)) {
    if (has_zeros) {
      return for_quads_of<PackedMultiply>(codes, multiply_packed<QuadReader<ByteQuads>, true>,
                                          multiply_packed<QuadReader<NibbleQuads>, true>, nullptr);
    }
    return for_quads_of(codes, multiply_packed<QuadReader<ByteQuads>>,
                        multiply_packed<QuadReader<NibbleQuads>>, multiply_packed<QuadReader<Fp4Quads>>);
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

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
