// What the tests share: small models in ONNX's text syntax, seeded tensors, and comparisons.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "backend/cpu/device.h"
#include "tilefuse/compile.h"
#include "tilefuse/error.h"
#include "tilefuse/session.h"

namespace tilefuse::test {

using Shape = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;
using Strings = std::vector<std::string>;

// A folder that goes away with all that is in it.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }
  // Makes the folders on the way.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);

// Each test sees the same numbers in every run.
Tensor normal(const Shape& shape, ElementType type = ElementType::kFloat32, double scale = 1);
int random_below(int limit);
Tensor tensor_of(const Shape& shape, const std::vector<double>& values,
                 ElementType type = ElementType::kFloat32);
std::vector<double> values_of(const Tensor& tensor);
std::string bytes_of(const Tensor& tensor);

// An initializer in ONNX's text syntax: float[2,3] name = {...}
std::string weight(const std::string& name, const Tensor& tensor);
std::string onnx_type(ElementType type);

// Within `tolerance` times the sum of the expected element and the root mean square of them all.
// NaN and infinity must be in the same places.
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5);
// What one rounding to the type, and sums in float32, may cost.
double tolerance_for(ElementType type);

// Whether `body` throws an Error of this kind, with all these words in its message.
testing::AssertionResult fails(const std::function<void()>& body, ErrorKind kind, const Strings& words);

// A model from the text of its graph, starting at the inputs: "(float[n] x) => (y) { y = Neg(x) }".
class Model {
 public:
  explicit Model(const std::string& graph, int opset = 17);

  const std::filesystem::path& path() const { return path_; }
  Plan compile(const CompileOptions& options = {}) const { return tilefuse::compile(path_, options); }
  Tensors run(const Tensors& inputs) const { return Session(compile()).run(inputs); }
  Tensors reference(const Tensors& inputs) const { return Reference(path_).run(inputs); }

  // Each step as its op, followed by its attributes if `with_attributes`.
  Strings steps(bool with_attributes = false, const CompileOptions& options = {}) const;
  // Why fusions of this name were not made, one a line.
  std::string obstacles(std::string_view fusion) const;
  // Whether the plans with and without fusion both give what the reference gives.
  testing::AssertionResult agrees(const Tensors& inputs, double tolerance = 1e-5) const;

 private:
  Folder folder_;
  std::filesystem::path path_;
};

// A model compiled for, and run on, one instruction set. The outputs start as NaN.
class Compiled {
 public:
  struct Options {
    int threads = 2;
    int64_t k_splits = 0;
    std::array<int64_t, 3> tile{};
    ElementType activations = ElementType::kFloat32;
  };

  Compiled(const Model& model, const cpu::Device& device, const Options& options);
  Compiled(const Model& model, const cpu::InstructionSet& simd, const Options& options)
      : Compiled(model, cpu::Device(simd), options) {}
  Compiled(const Model& model, const cpu::InstructionSet& simd) : Compiled(model, simd, {}) {}
  ~Compiled();

  // Gives the first output.
  Tensor run(const Tensors& inputs);
  void save(const std::filesystem::path& path) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

class OnEachInstructionSet : public testing::TestWithParam<const cpu::InstructionSet*> {
 protected:
  static const cpu::InstructionSet& simd() { return *GetParam(); }
};

#define TILEFUSE_ON_EACH_INSTRUCTION_SET(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(EachInstructionSet, suite,                                                \
                           testing::Range(cpu::supported_instruction_sets().data(),                  \
                                          std::to_address(cpu::supported_instruction_sets().end())), \
                           [](const auto& test) { return std::string(test.param->name); })

}  // namespace tilefuse::test
