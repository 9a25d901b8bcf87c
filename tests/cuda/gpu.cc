#include "tests/cuda/gpu.h"

#include <fmt/ranges.h>

#include <cstdlib>
#include <sstream>

namespace tilefuse::test {
namespace {

std::string why_there_is_no_gpu() {
  try {
    const Session session(Model("(float[1] x) => (y) { y = Neg(x) }").compile(for_gpu()));
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

void OnGpu::SetUp() {
  static const std::string obstacle = why_there_is_no_gpu();
  if (obstacle.empty()) return;
  if (std::getenv("TILEFUSE_NEEDS_GPU")) FAIL() << obstacle;
  GTEST_SKIP() << obstacle;
}

Trying::Trying(const std::string& words) {
  if (const char* earlier = std::getenv("TILEFUSE_CUDA_TRY")) earlier_words_ = earlier;
  setenv("TILEFUSE_CUDA_TRY", words.c_str(), 1);
  setenv("TILEFUSE_CUDA_LOG", log_.c_str(), 1);
}

Trying::~Trying() {
  setenv("TILEFUSE_CUDA_TRY", earlier_words_.c_str(), 1);
  unsetenv("TILEFUSE_CUDA_LOG");
}

Kernels Trying::kernels() const {
  constexpr size_t kStart = std::string_view(R"({"kernel": ")").size();
  Kernels names;
  std::istringstream lines(log());
  for (std::string line; std::getline(lines, line);)
    names.insert(line.substr(kStart, line.find('"', kStart) - kStart));
  return names;
}

CompileOptions for_gpu(CompileOptions options) {
  options.target = "cuda";
  return options;
}

Strings steps_on_host(const Plan& plan) {
  Strings ops;
  for (const StepReport& step : plan.report().steps) {
    if (step.device == "cpu") ops.push_back(step.op);
  }
  return ops;
}

Tensors run_on_gpu(Session& session, const Tensors& inputs) {
  Tensors first = session.run(inputs);
  for (int again = 0; again < 2; ++again) {
    const Tensors outputs = session.allocate_outputs(inputs);
    for (const Tensor& output : outputs) std::ranges::fill(output.bytes(), std::byte{0xFF});
    session.run(inputs, outputs);
    for (size_t i = 0; i < first.size(); ++i)
      EXPECT_TRUE(bytes_of(outputs[i]) == bytes_of(first[i])) << "output " << i << " varies";
  }
  return first;
}

testing::AssertionResult gives(const Plan& plan, const Tensors& inputs, const Tensors& expected,
                               double tolerance) {
  if (const Strings left = steps_on_host(plan); !left.empty())
    return testing::AssertionFailure() << fmt::format("{} run on the CPU", left);
  Session session(plan);
  const Tensors actual = run_on_gpu(session, inputs);
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!is_float(expected[i].type()) && bytes_of(actual[i]) != bytes_of(expected[i]))
      return testing::AssertionFailure()
             << "output " << i << " is not exact: " << is_close(actual[i], expected[i], 0).message();
    if (testing::AssertionResult result = is_close(actual[i], expected[i], tolerance); !result)
      return result << " in output " << i;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult agrees_on_gpu(const Model& model, const Tensors& inputs, double tolerance,
                                       const CompileOptions& options) {
  return gives(model.compile(for_gpu(options)), inputs, model.reference(inputs), tolerance);
}

std::filesystem::path exported(const std::string& file) {
  const char* folder = std::getenv("TILEFUSE_EXPORTS");
  return std::filesystem::path(folder ? folder : TILEFUSE_SOURCE_DIR "/tests/command/exports") / file;
}

Tensor integers(const Shape& shape, int low, int high, ElementType type) {
  const Tensor values(ElementType::kInt64, shape);
  for (int64_t& value : values.elements<int64_t>()) value = low + random_below(high - low + 1);
  return values.cast(type);
}

Tensor with(const Tensor& tensor, const std::map<int64_t, double>& changes) {
  std::vector<double> values = values_of(tensor);
  for (const auto& [position, value] : changes) values.at(position) = value;
  return tensor_of(tensor.shape(), values, tensor.type());
}

}  // namespace tilefuse::test
