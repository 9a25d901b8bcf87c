// These tests run on a GPU, or on the emulator, which leaves out those of the suite Large.
#pragma once

#include <fmt/format.h>

#include <set>

#include "tests/testing.h"

namespace tilefuse::test {

// Skips its tests if there is no GPU, unless TILEFUSE_NEEDS_GPU is set.
class OnGpu : public testing::Test {
 protected:
  void SetUp() override;
};

// Sets TILEFUSE_CUDA_TRY while it lasts, and keeps the log of the kernels that are chosen.
class Trying {
 public:
  explicit Trying(const std::string& words);
  Trying(const Trying&) = delete;
  Trying& operator=(const Trying&) = delete;
  ~Trying();

  std::string log() const { return read_file(log_); }
  std::set<std::string> kernels() const;

 private:
  Folder folder_;
  std::filesystem::path log_ = folder_.write("log", "");
  std::string earlier_words_;
};

using Kernels = std::set<std::string>;

CompileOptions for_gpu(CompileOptions options = {});

// The ops of the steps that the plan leaves to the CPU.
Strings steps_on_host(const Plan& plan);

// Runs three times, so that a graph is made and replayed, into outputs that start as NaN. All must agree.
Tensors run_on_gpu(Session& session, const Tensors& inputs);

// Whether every step is on the GPU, and the outputs are the expected ones.
testing::AssertionResult gives(const Plan& plan, const Tensors& inputs, const Tensors& expected,
                               double tolerance = 1e-5);
testing::AssertionResult agrees_on_gpu(const Model& model, const Tensors& inputs, double tolerance = 1e-5,
                                       const CompileOptions& options = {});

// A model in tests/command/exports, or in the kit's copy of that.
std::filesystem::path exported(const std::string& file);

Tensor integers(const Shape& shape, int low, int high, ElementType type = ElementType::kInt64);
// The tensor with some of its elements replaced.
Tensor with(const Tensor& tensor, const std::map<int64_t, double>& changes);

}  // namespace tilefuse::test
