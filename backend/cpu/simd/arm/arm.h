// The extensions of NEON. Each gives `base` with the loops that it improves, if the CPU has its features.
// Their sums are the same.
#pragma once

#include <optional>

#include "backend/cpu/simd/instruction_set.h"

namespace tilefuse::cpu {

// sdot, from Cortex-A55 and Neoverse N1.
std::optional<InstructionSet> with_neon_dot(InstructionSet base);
// usmmla, from Cortex-A510 and Neoverse V1. It builds on the former.
std::optional<InstructionSet> with_neon_i8mm(InstructionSet base);

// What with_neon_i8mm still needs of those that it replaces.
const IntegerLoops& neon_dot_integers();

}  // namespace tilefuse::cpu
