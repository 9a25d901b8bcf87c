#pragma once

#include <vector>

#include "backend/cuda/step.h"

namespace tilefuse::cuda {

// Consecutive steps on the GPU, which are enqueued at once. The first run on some tensors makes each call. If
// a second follows, the calls are captured as a graph, which it and all the later ones replay.
class Segment {
 public:
  Segment(Context& context, std::vector<Step*> steps) : context_(context), steps_(std::move(steps)) {}

  // Encodes the steps whose tensors have changed, or all. Gives the workspace that they need.
  int64_t encode(bool all);
  void forget_graph();
  // Returns when all have finished. A trace counts them on from `first_step`.
  void run(runtime::Trace* trace, size_t first_step);

  const std::vector<Step*>& steps() const { return steps_; }

 private:
  bool can_be_captured() const;
  void launch(const Step* step) const;
  void run_timed(runtime::Trace& trace, size_t first_step) const;

  Context& context_;
  std::vector<Step*> steps_;
  bool has_run_ = false;
  Graph graph_;
};

}  // namespace tilefuse::cuda
