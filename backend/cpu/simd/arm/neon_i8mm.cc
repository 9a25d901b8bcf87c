// The integer products of several rows, with Arm's multiplication of small matrices.
#ifdef __aarch64__
#include <sys/auxv.h>

#include "backend/cpu/simd/arm/arm.h"

#define TILEFUSE_EXTENSION N_NEON_I8MM
#define TILEFUSE_EXTENSION_BASE HWY_NEON_WITHOUT_AES
#define TILEFUSE_EXTENSION_FEATURES "+dotprod+i8mm"
#include "backend/cpu/simd/extension.h"

#include "backend/cpu/simd/arm/dot.h"

#include "backend/cpu/simd/arm/squares.h"

namespace tilefuse::cpu {
namespace {

// One row would fill half of each square. But only squares can read the weights that were widened for them.
void multiply(const IntegerProduct& product) {
  product.rows > 1 || product.is_b_widened ? N_NEON_I8MM::squares::multiply(product)
                                           : neon_dot_integers().multiply(product);
}

}  // namespace

std::optional<InstructionSet> with_neon_i8mm(InstructionSet base) {
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack.
  if ((getauxval(AT_HWCAP2) & kI8mm) == 0) return std::nullopt;
  base.name = "neoni8mm";
  base.integers.tile_rows = 2 * N_NEON_I8MM::squares::kMostPairs;
  base.integers.widen_quads = N_NEON_I8MM::squares::widen_quads;
  base.integers.multiply = multiply;
  return base;
}

}  // namespace tilefuse::cpu
#endif
