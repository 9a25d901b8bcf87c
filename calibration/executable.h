// Runs graphs on the CPU's tuned kernels while a model is being compiled.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "calibration/matrix.h"
#include "passes/stages.h"
#include "runtime/local_ranks.h"

namespace tilefuse::calibration {

struct Host {
  const runtime::Device& cpu;
  // Called often, with a fraction from 0 to 1. It may throw, to stop the work.
  std::function<void(std::string_view task, double fraction)> progress;
};

struct Compiled {
  std::shared_ptr<const runtime::Shards> shards;
  std::optional<DecoderInfo> decoder;
};

Compiled compile(ir::Graph graph, const passes::Options& options, const runtime::Device& cpu);

class Executable {
 public:
  Executable(ir::Graph graph, const runtime::Device& cpu)
      : ranks_(compile(std::move(graph), {}, cpu).shards, cpu, {}) {}

  // The tensors are dense.
  std::vector<ir::Tensor> run(std::span<const ir::TensorView> inputs);

 private:
  runtime::LocalRanks ranks_;
};

// Products of matrices of any size.
class Multiplier {
 public:
  explicit Multiplier(const runtime::Device& cpu);

  // a b
  Matrix product(const Matrix& a, const Matrix& b) { return run(plain_, a, b); }
  // a' b
  Matrix inner_products(const Matrix& a, const Matrix& b) { return run(transposed_, a, b); }

 private:
  static Matrix run(Executable& executable, const Matrix& a, const Matrix& b);

  Executable plain_;
  Executable transposed_;
};

}  // namespace tilefuse::calibration
