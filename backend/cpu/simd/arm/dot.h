// Arm's dot product, for an extension that has it.
#pragma once

#include "backend/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

inline constexpr bool kHasDot = true;
inline constexpr int32_t kByteShift = 0x80;  // Both its operands are signed.

HWY_INLINE WordVector plus_dots(WordVector sums, WordVector shifted, WordVector signed_bytes) {
  return WordVector(
      vdotq_s32(sums.raw, vreinterpretq_s8_s32(shifted.raw), vreinterpretq_s8_s32(signed_bytes.raw)));
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
