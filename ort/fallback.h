#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "ort/submodel.h"

namespace tilefuse::ort {

// A partition on the host's own kernels, for the runs in which tilefuse fails or may differ from them. It
// opens its session when it is first needed, and reads the weights where the host keeps them.
class Fallback {
 public:
  Fallback(Ort::ConstGraph partition, Ort::ConstNode node, int threads);

  // Writes the fused node's outputs. Gives false, and writes nothing, if the host cannot run it either.
  bool run(Ort::KernelContext context);

 private:
  void open();
  std::vector<Ort::Value> compute(Ort::KernelContext context);

  std::string model_;
  std::vector<std::string> input_names_;  // These two are in the fused node's order.
  std::vector<std::string> output_names_;
  int threads_;

  std::once_flag is_open_;
  Ort::Env environment_{nullptr};
  Ort::Session session_{nullptr};
};

}  // namespace tilefuse::ort
