#pragma once

#include <optional>

#include "backend/cuda/driver/blas.h"
#include "backend/cuda/driver/dnn.h"
#include "backend/cuda/faults.h"
#include "backend/cuda/process_group.h"
#include "backend/cuda/trials.h"

namespace tilefuse::cuda {

// What the steps of one queue share.
struct Context {
  Context(const Gpu& own, const runtime::QueueOptions& options) : gpu(own), group(gpu, options) {}

  const Blas& blas() { return loaded_blas ? *loaded_blas : loaded_blas.emplace(gpu); }
  Dnn& dnn() { return loaded_dnn ? *loaded_dnn : loaded_dnn.emplace(); }

  const Trials trials = Trials::from_environment();
  const Gpu gpu;
  const Stream compute{gpu};
  const Stream communication{gpu, /*is_urgent=*/true};
  Faults faults{gpu, compute};
  ProcessGroup group;
  std::optional<Blas> loaded_blas;
  std::optional<Dnn> loaded_dnn;

  // For what a step needs only while it runs.
  int64_t workspace_bytes = 0;
  Memory workspace = gpu.allocate(workspace_bytes);
};

}  // namespace tilefuse::cuda
