#pragma once

#include <optional>

#include "backend/cuda/kernels/formula.h"
#include "ir/program.h"

namespace tilefuse::cuda {

// Nothing for a program that needs more than float lanes and the common functions, or is too long.
std::optional<Code> lower(const ir::Program& program);

}  // namespace tilefuse::cuda
