#pragma once

#include <span>

#include "backend/cpu/simd/instruction_set.h"
#include "ir/ops/reductions.h"

namespace tilefuse::cpu {

// ir::AllReduce::combine on two or more arrays of `count` elements. The bits do not depend on the instruction
// set, nor on where an element lies in its array. `result` may be one of the parts.
void combine(ir::Reduction reduction, ElementType type, std::span<const std::byte* const> parts,
             int64_t count, std::byte* result, const InstructionSet& simd);

}  // namespace tilefuse::cpu
