#pragma once

#include "runtime/accelerator.h"

namespace tilefuse::cuda {

// Throws kDevice if there is no GPU that will do.
std::unique_ptr<runtime::Accelerator> open_accelerator(int rank);

}  // namespace tilefuse::cuda
