#include "backend/cpu/simd/instruction_set.h"

#include <hwy/targets.h>

#include <vector>

#include "backend/cpu/simd/amx/amx.h"

namespace tilefuse::cpu {
namespace {

// As TILEFUSE_ISA spells it.
std::string_view name_of(int64_t target) {
  switch (target) {
    case HWY_AVX3_DL: return "avx512vnni";
    case HWY_AVX3: return "avx512";
    case HWY_AVX2: return "avx2";
    case HWY_SSE2: return "sse2";
    case HWY_NEON_BF16: return "neondot";
    case HWY_NEON_WITHOUT_AES: return "neon";
    default: return "generic";
  }
}

// A CPU that has a target also has all the worse ones.
template <class Loops>
const Loops& best_for(int64_t target, const Variants<Loops>& variants) {
  return *variants.lower_bound(target)->second;
}

}  // namespace

std::span<const InstructionSet> supported_instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> supported;
    for (const auto& [target, integers] : integer_variants()) {  // No family has more.
      if ((hwy::SupportedTargets() & target) == 0) continue;
      supported.push_back({best_for(target, vector_variants()), name_of(target),
                           best_for(target, float_variants()), best_for(target, decode_variants()), *integers,
                           best_for(target, conv_variants()), best_for(target, code_variants())});
    }
    if (const std::optional<InstructionSet> tiled = with_amx(supported.front()))
      supported.insert(supported.begin(), *tiled);
    return supported;
  }();
  return sets;
}

}  // namespace tilefuse::cpu
