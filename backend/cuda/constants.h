#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/cuda/driver/gpu.h"
#include "support/memory.h"

namespace tilefuse::cuda {

// GPU memory whose contents derive from weights. It is filled once, and shared by all sessions that hold it.
struct Constant {
  std::string key;                   // Identifies it. It includes the weights' addresses.
  std::vector<SharedBytes> weights;  // Kept alive, so that those addresses are not reused.
  int64_t bytes;
};

// `fill` must have finished when it returns.
Memory share_constant(const Gpu& gpu, const Constant& constant, const std::function<void(std::byte*)>& fill);

// The weight as it is.
Memory upload(const Gpu& gpu, const Stream& stream, const SharedBytes& weight);

}  // namespace tilefuse::cuda
