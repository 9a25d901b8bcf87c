#pragma once

#include "backend/cuda/driver/gpu.h"

namespace tilefuse::cuda::emulator {

// Runs every thread of a kernel on the calling one.
void run_grid(const Entry& entry, const Grid& grid, const void* arguments);

}  // namespace tilefuse::cuda::emulator
