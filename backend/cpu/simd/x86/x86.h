// The extensions of AVX2 and AVX-512. Each gives `base` with the loops that it improves, if the CPU has its
// features.
#pragma once

#include <optional>

#include "backend/cpu/simd/instruction_set.h"

namespace tilefuse::cpu {

// VNNI in 256 bits, for CPUs without AVX-512: from Alder Lake and Sierra Forest. The sums are the same.
std::optional<InstructionSet> with_avx_vnni(InstructionSet base);
// VNNI for Cascade Lake and Cooper Lake, which lack the rest of Highway's next target. The sums are the same.
std::optional<InstructionSet> with_cascade_lake(InstructionSet base);
// Dot products of bfloat16, from Zen 4.
std::optional<InstructionSet> with_avx512_bf16(InstructionSet base);

}  // namespace tilefuse::cpu
