// The loops on integers, compiled once more with AVX-VNNI.
#ifdef __x86_64__
#include "backend/cpu/simd/x86/x86.h"

#define TILEFUSE_EXTENSION N_AVX_VNNI
#define TILEFUSE_EXTENSION_BASE HWY_AVX2
#define TILEFUSE_EXTENSION_FEATURES "avxvnni"
#include "backend/cpu/simd/extension.h"

#include "backend/cpu/simd/x86/vnni.h"

namespace tilefuse::cpu {

std::optional<InstructionSet> with_avx_vnni(InstructionSet base) {
  if (!__builtin_cpu_supports("avxvnni")) return std::nullopt;
  return N_AVX_VNNI::with_vnni(base, "avxvnni");
}

}  // namespace tilefuse::cpu
#endif
