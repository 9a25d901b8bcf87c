#pragma once

#include <optional>

#include "backend/cpu/simd/instruction_set.h"

namespace tilefuse::cpu {

// Gives `base` with its integer products in the tiles of AMX, if the CPU has those. They give
// the same bits. It asks Linux to let this process use them.
std::optional<InstructionSet> with_amx(InstructionSet base);

}  // namespace tilefuse::cpu
