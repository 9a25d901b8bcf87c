#pragma once

#include <vector>

#include "backend/cuda/driver/gpu.h"
#include "backend/cuda/kernels/fault.h"
#include "runtime/plan.h"

namespace tilefuse::cuda {

// Turns a Fault that a queue's kernel has reported into the error that the op's `evaluate` would throw.
class Faults {
 public:
  Faults(const Gpu& gpu, const Stream& stream);

  FaultReporter reporter_for(const runtime::Plan& plan, const runtime::Step& step);
  // The stream must be idle.
  void throw_if_any();
  void clear();

 private:
  struct Source {
    const runtime::Plan& plan;
    const runtime::Step& step;
  };

  const Stream& stream_;
  Memory is_claimed_;
  Memory record_;
  std::vector<Source> sources_;
};

}  // namespace tilefuse::cuda
