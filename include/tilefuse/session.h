#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tilefuse/plan.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

struct SessionOptions {
  /// 0 means one for each core. Results have the same bits for any number.
  int threads = 0;
};

/// Runs a plan, for one thread at a time. It stays usable after a run has failed.
/// Inputs and outputs are in the order of Plan::inputs() and Plan::outputs().
class Session {
 public:
  explicit Session(const Plan& plan, const SessionOptions& options = {});
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  /// Runs into new tensors.
  std::vector<Tensor> run(std::span<const Tensor> inputs);

  /// Tensors of the right types and shapes for the outputs of a run on these inputs.
  std::vector<Tensor> allocate_outputs(std::span<const Tensor> inputs);
  /// Runs into the caller's tensors, which may overlap neither the inputs nor each other. Once the
  /// session has seen the largest shapes, a plan of tuned steps allocates nothing.
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// The same, and gives the seconds that each of the report's steps took.
  std::vector<double> profile(std::span<const Tensor> inputs, std::span<const Tensor> outputs);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tilefuse
