#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/cuda/driver/gpu.h"
#include "support/memory.h"

namespace tilefuse::cuda {

// What is made on a GPU from some weights. It is made once, and shared by all the sessions that hold it.
struct Constant {
  std::string key;                   // Tells it from all else, by the weights' addresses among other things.
  std::vector<SharedBytes> weights;  // Kept alive, so that those addresses mean nothing else.
  int64_t bytes;
};

// `fill` must have finished when it returns.
Memory share_constant(const Gpu& gpu, const Constant& constant, const std::function<void(std::byte*)>& fill);

// The weight as it is.
Memory upload(const Gpu& gpu, const Stream& stream, const SharedBytes& weight);

}  // namespace tilefuse::cuda
