#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "ort/fallback.h"
#include "tilefuse/session.h"

namespace tilefuse::ort {

// A partition, compiled. The host may run it from several threads at once. A run that fails, or whose results
// are not finite, is repeated on the host's kernels: they accept more than ONNX defines, and each treats NaN
// and overflow in its own way.
class FusedNode : public OrtNodeComputeInfo {
 public:
  FusedNode(Ort::ConstGraph partition, Ort::ConstNode node, std::shared_ptr<const Plan> plan,
            const SessionOptions& options);

 private:
  // An output, and the host's memory for it. The tensor borrows that memory, unless it overlaps an input.
  struct Result {
    Tensor tensor;
    std::byte* destination;
  };

  std::vector<Tensor> inputs_of(Ort::KernelContext context) const;
  std::vector<Result> run(Session& session, Ort::KernelContext context) const;
  std::vector<Result> run_on_idle_session(Ort::KernelContext context);
  bool fall_back(Ort::KernelContext context, std::string_view reason);
  void compute(Ort::KernelContext context);

  std::shared_ptr<const Plan> plan_;
  SessionOptions options_;
  // Where the plan's tensors are among the node's.
  std::vector<size_t> input_positions_;
  std::vector<size_t> output_positions_;
  Fallback fallback_;

  std::mutex mutex_;
  std::list<Session> idle_sessions_;
};

}  // namespace tilefuse::ort
