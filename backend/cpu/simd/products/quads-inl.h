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

inline constexpr bool kHasSignedDot = HWY_TARGET == HWY_NEON_BF16;
inline constexpr bool kHasDot = HWY_TARGET == HWY_AVX3_DL || kHasSignedDot;
// Arm's dot product takes signed weights, which only whole bytes have to be shifted into.
inline constexpr int32_t kByteShift = kHasSignedDot ? 0x80 : 0;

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

// The three kinds of quads. `half` gives the unsigned numbers of the first or the last four k of a step.
struct ByteQuads {
  static constexpr int64_t kStepBytes = 2 * kWordRowBytes;

  static HWY_INLINE hn::Vec<Bytes> half(const std::byte* step, int64_t which) {
    return hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(step + which * kWordRowBytes));
  }
};

struct NibbleQuads {
  static constexpr int64_t kStepBytes = kWordRowBytes;

  static HWY_INLINE hn::Vec<Bytes> half(const std::byte* step, int64_t which) {
    const WordVector words = hn::BitCast(kWords, ByteQuads::half(step, 0));
    return hn::BitCast(
        kBytes, hn::And(hn::ShiftRightSame(words, static_cast<int>(4 * which)), hn::Set(kWords, 0x0F0F0F0F)));
  }
};

struct Fp4Quads {
  static constexpr int64_t kStepBytes = kWordRowBytes;

  static HWY_INLINE hn::Vec<Bytes> half(const std::byte* step, int64_t which) {
    const auto twice_plus_12 =
        hn::Dup128VecFromValues(kBytes, 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return hn::TableLookupBytes(twice_plus_12, NibbleQuads::half(step, which));
  }
};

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
