#include "backend/cpu/simd/instruction_set.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#define TILEFUSE_COMPUTES_ON_BYTES
#include "backend/cpu/simd/targets.h"

#include <hwy/targets.h>

#include "backend/cpu/simd/amx/amx.h"
#include "backend/cpu/simd/arm/arm.h"
#include "backend/cpu/simd/x86/x86.h"

namespace tilefuse::cpu {
namespace {

// For features that Highway has no target for. It ranks just above its base.
struct Extension {
  std::string_view base;
  std::optional<InstructionSet> (*extend)(InstructionSet base);
};

constexpr std::initializer_list<Extension> kExtensions{
#if HWY_ARCH_ARM_A64
    {"neon", with_neon_dot},
    {"neondot", with_neon_i8mm},
#elif HWY_ARCH_X86_64
    {"avx512vnni", with_amx},
    {"avx512vnni", with_avx512_bf16},
    {"avx512", with_cascade_lake},
    {"avx2", with_avx_vnni},
#endif
};

// As TILEFUSE_ISA spells it.
std::string_view name_of(int64_t target) {
  switch (target) {
    case HWY_AVX3_DL: return "avx512vnni";
    case HWY_AVX3: return "avx512";
    case HWY_AVX2: return "avx2";
    case HWY_SSE2: return "sse2";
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
      if ((HWY_SUPPORTED_TARGETS & target) == 0) continue;
      supported.push_back({best_for(target, vector_variants()), name_of(target),
                           best_for(target, float_variants()), best_for(target, decode_variants()), *integers,
                           best_for(target, int16_variants()), best_for(target, conv_variants()),
                           best_for(target, code_variants())});
    }
    for (const auto& [name, extend] : kExtensions) {
      const auto base = std::ranges::find(supported, name, &InstructionSet::name);
      if (base == supported.end()) continue;
      if (const std::optional<InstructionSet> better = extend(*base)) supported.insert(base, *better);
    }
    return supported;
  }();
  return sets;
}

}  // namespace tilefuse::cpu
