// The loops that gain from VNNI, for an extension that has it.
#pragma once

#include "backend/cpu/simd/instruction_set.h"
#include "backend/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tilefuse::cpu::HWY_NAMESPACE {

inline constexpr bool kHasDot = true;
inline constexpr int32_t kByteShift = 0;

HWY_INLINE WordVector plus_dots(WordVector sums, WordVector unsigned_bytes, WordVector signed_bytes) {
#if HWY_TARGET == HWY_AVX2
  return {_mm256_dpbusd_avx_epi32(sums.raw, unsigned_bytes.raw, signed_bytes.raw)};
#else
  return {_mm512_dpbusd_epi32(sums.raw, unsigned_bytes.raw, signed_bytes.raw)};
#endif
}

HWY_INLINE WordVector plus_pairs(WordVector sums, WordVector pairs, WordVector factors) {
#if HWY_TARGET == HWY_AVX2
  return pinned(WordVector{_mm256_dpwssd_avx_epi32(sums.raw, pairs.raw, factors.raw)});
#else
  return pinned(WordVector{_mm512_dpwssd_epi32(sums.raw, pairs.raw, factors.raw)});
#endif
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#include "backend/cpu/simd/conv/codes-inl.h"
#include "backend/cpu/simd/products/int16-inl.h"
#include "backend/cpu/simd/products/integer_loops.cc"  // NOLINT(bugprone-suspicious-include)

namespace tilefuse::cpu::HWY_NAMESPACE {

inline InstructionSet with_vnni(InstructionSet base, std::string_view name) {
  base.name = name;
  base.integers = kLoops;
  base.int16 = int16::kLoops;
  base.codes = codes::kLoops;
  return base;
}

}  // namespace tilefuse::cpu::HWY_NAMESPACE
