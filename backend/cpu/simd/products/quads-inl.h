// What both the float and the integer products need to read weights in quads, and their scales.
#if defined(TILEFUSE_SIMD_QUADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEFUSE_SIMD_QUADS_INL_H
#undef TILEFUSE_SIMD_QUADS_INL_H
#else
#define TILEFUSE_SIMD_QUADS_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/simd/products/packed.h"
#include "backend/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

using Bytes = hn::Repartition<uint8_t, Floats>;
inline constexpr Bytes kBytes;

#ifndef TILEFUSE_EXTENSION  // It would bring its own.
inline constexpr bool kHasDot = HWY_TARGET == HWY_AVX3_DL;
// What must be taken off an unsigned byte for the dot product. Nibbles fit as they are.
inline constexpr int32_t kByteShift = 0;

// Adds to each lane the four products of its bytes.
HWY_INLINE WordVector plus_dots(WordVector sums, WordVector shifted, WordVector signed_bytes) {
  return hn::SumOfMulQuadAccumulate(kWords, hn::BitCast(kBytes, shifted),
                                    hn::BitCast(hn::RebindToSigned<Bytes>(), signed_bytes), sums);
}
#endif

inline constexpr int64_t kWordRowBytes = kPanel * sizeof(uint32_t);

inline constexpr int64_t kPrefetchBytes = 2048;

// One row is bound by memory, and the hardware's prefetcher starts afresh on each page.
template <int64_t kPanels, int64_t kStepBytes>
HWY_INLINE void prefetch_step(const std::byte* current, int64_t panel_bytes, int64_t ahead = kPrefetchBytes) {
  for (int64_t p = 0; p < kPanels; ++p) {
    for (int64_t line = 0; line < kStepBytes; line += kWordRowBytes)
      __builtin_prefetch(current + p * panel_bytes + line + ahead);
  }
}

template <int64_t kPanels>
HWY_INLINE void prefetch_scales(const std::byte* upcoming, int64_t panel_bytes) {
  for (int64_t p = 0; p < kPanels; ++p)
    __builtin_prefetch(upcoming + p * panel_bytes, 0, /*to the L2 cache*/ 2);
}

// How far ahead to fetch with so many bytes left in each panel. Near their end, that is in the next panels.
template <int64_t kPanels>
constexpr int64_t prefetch_distance(int64_t left, int64_t panel_bytes) {
  return kPrefetchBytes + (left > kPrefetchBytes ? 0 : (kPanels - 1) * panel_bytes);
}

// `quad` gives the unsigned numbers of the index'th four k after `run`, which starts one.
template <int kCodeBits>
struct Quads {
  static constexpr int kBits = kCodeBits;
  static constexpr int64_t kRun = QuadFormat{kBits}.run();
  static constexpr int64_t kStepBytes = kBits * kWordRowBytes / 4;

  static HWY_INLINE hn::Vec<Bytes> quad(const std::byte* run, int64_t index) {
    const std::byte* row = run + index * kBits / 8 * kWordRowBytes;
    if constexpr (kBits == 8) return hn::BitCast(kBytes, words_at(row));
    const auto shift = static_cast<int>(index * kBits % 8);
    // Arm can shift bytes, and their top bits then need no mask.
    if (HWY_ARCH_ARM && shift + kBits == 8)
      return hn::ShiftRightSame(hn::BitCast(kBytes, words_at(row)), shift);
    WordVector numbers = hn::ShiftRightSame(words_at(row), shift);
    if (shift + kBits > 8) {
      numbers = hn::BitwiseIfThenElse(low_bits(8 - shift), numbers,
                                      hn::ShiftLeftSame(words_at(row + kWordRowBytes), 8 - shift));
    }
    return hn::BitCast(kBytes, hn::And(numbers, low_bits(kBits)));
  }

  // Of each byte.
  static HWY_INLINE WordVector low_bits(int count) {
    return hn::BitCast(kWords, hn::Set(kBytes, static_cast<uint8_t>((1 << count) - 1)));
  }

 private:
  static HWY_INLINE WordVector words_at(const std::byte* row) {
    return hn::BitCast(kWords, hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(row)));
  }
};

using ByteQuads = Quads<8>;
using NibbleQuads = Quads<4>;

struct Fp4Quads : NibbleQuads {
  static HWY_INLINE hn::Vec<Bytes> quad(const std::byte* run, int64_t index) {
    const auto twice_plus_12 =
        hn::Dup128VecFromValues(kBytes, 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return hn::TableLookupBytes(twice_plus_12, NibbleQuads::quad(run, index));
  }
};

// Calls `use` with the Quads that hold such codes.
HWY_INLINE auto with_quads(ElementType codes, auto use) {
  switch (QuadFormat::of(codes).bits) {
    case 3: return use(Quads<3>());
    case 4: return use(NibbleQuads());
    case 5: return use(Quads<5>());
    case 6: return use(Quads<6>());
    default: return use(ByteQuads());
  }
}

// Follows the scales and zeros of some panels along k.
template <int64_t kPanels>
class ScaleCursor {
 public:
  HWY_INLINE ScaleCursor(const Scales& all, int64_t panel)
      : all_(all),
        scales_(all.scales.data + panel * all.scales.panel_stride),
        zeros_(all.zeros.data ? all.zeros.data + panel * all.zeros.panel_stride : nullptr),
        upcoming_(all.upcoming.data + panel * all.upcoming.panel_bytes),
        left_(all.left_in_first_block) {}

  HWY_INLINE bool has_zeros() const { return zeros_ != nullptr; }
  HWY_INLINE const float* scales() const { return scales_; }
  HWY_INLINE Vector scale(int64_t v) const {
    return read(vector_at<float>(scales_, all_.scales.panel_stride, v));
  }
  HWY_INLINE Vector zero(int64_t v) const {
    return read(vector_at<float>(zeros_, all_.zeros.panel_stride, v));
  }

  // `depth` must not reach past the end of the block.
  HWY_INLINE void advance(int64_t depth) {
    left_ -= depth;
    if (left_ > 0) return;
    left_ = all_.block;
    scales_ += kPanel;
    if (zeros_) zeros_ += kPanel;
    prefetch_scales<kPanels>(upcoming_, all_.upcoming.panel_bytes);
    upcoming_ += all_.upcoming_row_bytes;
  }

 private:
  const Scales& all_;
  const float* scales_;
  const float* zeros_;
  const std::byte* upcoming_;
  int64_t left_;
};

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
