#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "ort/options.h"
#include "ort/submodel.h"

namespace tilefuse::ort {

// A partition, compiled. The host may run it from several threads at once.
class FusedNode : public OrtNodeComputeInfo {
 public:
  FusedNode(Ort::ConstGraph partition, Ort::ConstNode node, const Options& options, const FirmInputs& firm);

 private:
  std::vector<Tensor> inputs_of(Ort::KernelContext context) const;
  void run(Session& session, Ort::KernelContext context) const;
  void compute(Ort::KernelContext context);

  Plan plan_;
  SessionOptions options_;
  // Where the plan's tensors are among the node's.
  std::vector<size_t> input_positions_;
  std::vector<size_t> output_positions_;

  std::mutex mutex_;
  std::list<Session> idle_sessions_;
};

}  // namespace tilefuse::ort
