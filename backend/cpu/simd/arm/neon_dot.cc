// The integer products and convolutions, compiled once more with Arm's dot product.
#ifdef __aarch64__
#include <sys/auxv.h>

#include "backend/cpu/simd/arm/arm.h"

#define TILEFUSE_EXTENSION N_NEON_DOT
#define TILEFUSE_EXTENSION_BASE HWY_NEON_WITHOUT_AES
#define TILEFUSE_EXTENSION_FEATURES "+dotprod"
#include "backend/cpu/simd/extension.h"

#include "backend/cpu/simd/arm/dot.h"

#include "backend/cpu/simd/conv/codes-inl.h"
#include "backend/cpu/simd/products/integer_loops.cc"  // NOLINT(bugprone-suspicious-include)

namespace tilefuse::cpu {

const IntegerLoops& neon_dot_integers() { return N_NEON_DOT::kLoops; }

std::optional<InstructionSet> with_neon_dot(InstructionSet base) {
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return std::nullopt;
  base.name = "neondot";
  base.integers = neon_dot_integers();
  base.codes = N_NEON_DOT::codes::kLoops;
  return base;
}

}  // namespace tilefuse::cpu
#endif
