#pragma once

#include "runtime/device.h"

namespace tilefuse::cuda {

// Throws kDevice if there is no GPU that will do.
std::unique_ptr<runtime::Queue> make_queue(const runtime::Device& host, const runtime::QueueOptions& options);

}  // namespace tilefuse::cuda
