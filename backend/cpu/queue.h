#pragma once

#include <memory>

#include "backend/cpu/threading/tile_runner.h"
#include "runtime/device.h"

namespace tilefuse::cpu {

// A step as the queue runs it: one kernel, or a collective with the kernels around it.
class LoadedStep : public runtime::Kernel {
 public:
  // Memory that the step needs while it runs, for the tensors that it is bound to. All steps share it.
  virtual int64_t staging_bytes() const { return 0; }
  // Comes between `bind` and `run`, and again whenever the staging memory may have moved.
  virtual void prepare(TileRunner& workers, std::byte* staging) = 0;
  virtual void run(TileRunner& workers, const runtime::Tracer& tracer) = 0;
  // The kernel that it starts with, if any.
  virtual const TiledKernel* first_kernel() const { return nullptr; }

  // The first kernel of a later step that has a Work::phase_of_weights. The queue sets it.
  const TiledKernel* upcoming = nullptr;
};

std::unique_ptr<runtime::Queue> make_queue(const InstructionSet& simd, const runtime::QueueOptions& options);

}  // namespace tilefuse::cpu
