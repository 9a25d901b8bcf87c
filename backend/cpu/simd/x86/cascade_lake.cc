// The loops on integers, compiled once more with AVX-512's VNNI alone.
#ifdef __x86_64__
#include "backend/cpu/simd/x86/x86.h"

#define TILEFUSE_EXTENSION N_CASCADE_LAKE
#define TILEFUSE_EXTENSION_BASE HWY_AVX3
#define TILEFUSE_EXTENSION_FEATURES "avx512vnni"
#include "backend/cpu/simd/extension.h"

#include "backend/cpu/simd/x86/vnni.h"

namespace tilefuse::cpu {

std::optional<InstructionSet> with_cascade_lake(InstructionSet base) {
  if (!__builtin_cpu_supports("avx512vnni")) return std::nullopt;
  return N_CASCADE_LAKE::with_vnni(base, "cascadelake");
}

}  // namespace tilefuse::cpu
#endif
