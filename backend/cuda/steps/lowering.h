#pragma once

#include <optional>

#include "backend/cuda/kernels/formula.h"
#include "ir/program.h"

namespace tilefuse::cuda {

// What a program's first input is.
enum FirstInput { kOwnResult, kTensor };

// Nothing for a program that needs more than float lanes and the common functions, or is too long.
std::optional<Code> lower(const ir::Program& program, FirstInput first);

}  // namespace tilefuse::cuda
