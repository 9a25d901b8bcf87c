// What the calling thread can do in a second, at best: the inner loops, on operands that never leave the
// cache.
#pragma once

#include "backend/cpu/simd/instruction_set.h"

namespace tilefuse::cpu {

// Multiply-adds.
double float_rate(const InstructionSet& simd);
double integer_rate(const InstructionSet& simd);
// Bytes, from a buffer of this size.
double read_rate(const InstructionSet& simd, int64_t bytes);

}  // namespace tilefuse::cpu
