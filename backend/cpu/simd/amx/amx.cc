#include "backend/cpu/simd/amx/amx.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#define TILEFUSE_COMPUTES_ON_BYTES
#include "backend/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/simd/amx/amx.cc"
#include <hwy/foreach_target.h>  // Includes this file once more for each target.

#include <hwy/highway.h>

#include "backend/cpu/simd/amx/codes-inl.h"
#include "backend/cpu/simd/amx/groups-inl.h"

#if HWY_ONCE
namespace tilefuse::cpu {

std::optional<InstructionSet> with_amx([[maybe_unused]] InstructionSet base) {
#if HWY_TARGETS & HWY_AVX3_DL
  constexpr unsigned kTilesOfBytes = 3U << 24;
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr long kTileData = 18;
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & kTilesOfBytes) == kTilesOfBytes &&
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    base.name = "amx";
    base.codes.strip_rows = 7 * amx::kRows;
    base.codes.multiply = N_AVX3_DL::code_tiles::multiply;
    base.integers.multiply = N_AVX3_DL::group_tiles::multiply;
    return base;
  }
#endif
  return std::nullopt;
}

}  // namespace tilefuse::cpu
#endif
