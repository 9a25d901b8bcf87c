#include "tests/testing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <random>

#include "api/bridge.h"
#include "backend/cpu/device.h"
#include "backend/schedule/scheduler.h"
#include "frontend/importer.h"
#include "passes/stages.h"
#include "runtime/communicator.h"
#include "runtime/plan_file.h"
#include "runtime/session.h"
#include "runtime/transports.h"
#include "support/files.h"

namespace tilefuse::test {
namespace {

// Starts afresh with each test, so that no test depends on which ran before it.
std::mt19937& generator() {
  static const testing::TestInfo* owner = nullptr;
  static std::mt19937 random;  // NOLINT(bugprone-random-generator-seed)
  const testing::TestInfo* current = testing::UnitTest::GetInstance()->current_test_info();
  if (std::exchange(owner, current) != current) random.seed();  // NOLINT(bugprone-random-generator-seed)
  return random;
}

}  // namespace

Folder::Folder() {
  std::string name = std::filesystem::temp_directory_path() / "tilefuse-test-XXXXXX";
  if (!mkdtemp(name.data())) throw std::runtime_error("cannot make a temporary folder");
  path_ = name;
}

Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path Folder::write(const std::filesystem::path& name, std::string_view contents) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << contents;
  return path_ / name;
}

std::string read_file(const std::filesystem::path& path) {
  return std::string(tilefuse::read_file(path).text());
}

Tensor normal(const Shape& shape, ElementType type, double scale) {
  const Tensor values(ElementType::kFloat64, shape);
  std::normal_distribution<double> distribution(0, scale);
  for (double& value : values.elements<double>()) value = distribution(generator());
  return values.cast(type);
}

int random_below(int limit) { return static_cast<int>(generator()() % limit); }

Tensor tensor_of(const Shape& shape, const std::vector<double>& values, ElementType type) {
  const Tensor wide(ElementType::kFloat64, shape);
  if (values.size() != wide.element_count()) throw std::logic_error("the values do not fill the shape");
  std::ranges::copy(values, wide.elements<double>().begin());
  return wide.cast(type);
}

std::vector<double> values_of(const Tensor& tensor) {
  const Tensor wide = tensor.cast(ElementType::kFloat64);
  return {wide.elements<double>().begin(), wide.elements<double>().end()};
}

std::string bytes_of(const Tensor& tensor) {
  return {tensor.elements<char>().begin(), tensor.elements<char>().end()};
}

std::string onnx_type(ElementType type) {
  if (type == ElementType::kFloat32) return "float";
  if (type == ElementType::kFloat64) return "double";
  if (type == ElementType::kFloat4E2m1) return "float4e2m1";
  if (type == ElementType::kFloat8E8m0) return "float8e8m0";
  std::string name(name_of(type));
  std::erase(name, '_');
  return name;
}

std::string weight(const std::string& name, const Tensor& tensor) {
  // The text syntax gives half-precision floats by their bits, and smaller types by their bytes.
  const int bits = bits_of(tensor.type());
  const bool is_raw = bits < 8 || (is_float(tensor.type()) && bits <= 16);
  const std::string elements = !is_raw      ? fmt::format("{}", fmt::join(values_of(tensor), ","))
                               : bits == 16 ? fmt::format("{}", fmt::join(tensor.elements<uint16_t>(), ","))
                                            : fmt::format("{}", fmt::join(tensor.elements<uint8_t>(), ","));
  const std::string shape = tensor.shape().empty() ? "" : fmt::format("[{}]", fmt::join(tensor.shape(), ","));
  return fmt::format("{}{} {} = {{{}}}", onnx_type(tensor.type()), shape, name, elements);
}

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.type() != expected.type() || actual.shape() != expected.shape()) {
    return testing::AssertionFailure()
           << fmt::format("{}{} should be {}{}", name_of(actual.type()), actual.shape(),
                          name_of(expected.type()), expected.shape());
  }
  const std::vector<double> got = values_of(actual);
  const std::vector<double> wanted = values_of(expected);
  double squares = 0;
  for (const double value : wanted) squares += std::isfinite(value) ? value * value : 0;
  const double typical = std::sqrt(squares / static_cast<double>(wanted.size()));
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    if (std::isfinite(wanted[i]) &&
        std::abs(got[i] - wanted[i]) <= tolerance * (std::abs(wanted[i]) + typical))
      continue;
    return testing::AssertionFailure()
           << fmt::format("element {} of {} is {}, not {}", i, actual.shape(), got[i], wanted[i]);
  }
  return testing::AssertionSuccess();
}

double tolerance_for(ElementType type) {
  return type == ElementType::kFloat16 ? 2e-3 : type == ElementType::kBfloat16 ? 1.6e-2 : 1e-5;
}

testing::AssertionResult fails(const std::function<void()>& body, ErrorKind kind, const Strings& words) {
  try {
    body();
  } catch (const Error& error) {
    const std::string message = error.what();
    const bool says_all =
        std::ranges::all_of(words, [&](const std::string& word) { return message.contains(word); });
    if (error.kind() == kind && says_all) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "the error, of kind " << static_cast<int>(error.kind()) << ", is: " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

Model::Model(const std::string& graph, int opset)
    : path_(folder_.write(
          "model.onnxtxt",
          fmt::format(R"(<ir_version: 10, opset_import: ["" : {}, "local" : 1, "ai.tilefuse" : 1]> model {})",
                      opset, graph))) {}

Strings Model::steps(bool with_attributes, const CompileOptions& options) const {
  Strings texts;
  for (const StepReport& step : compile(options).report().steps) {
    texts.push_back(with_attributes && !step.attributes.empty() ? step.op + " " + step.attributes : step.op);
  }
  return texts;
}

std::string Model::obstacles(std::string_view fusion) const {
  std::string text;
  compile({.on_remark = [&](const Remark& remark) {
    if (remark.fusion == fusion && !remark.obstacle.empty()) text += remark.obstacle + "\n";
  }});
  return text;
}

testing::AssertionResult Model::agrees(const Tensors& inputs, double tolerance) const {
  const Tensors expected = reference(inputs);
  for (const bool fuse : {true, false}) {
    const Tensors actual = Session(compile({.fuse = fuse})).run(inputs);
    for (size_t i = 0; i < expected.size(); ++i) {
      testing::AssertionResult result = is_close(actual[i], expected[i], tolerance);
      if (!result) return result << " in output " << i << (fuse ? ", fused" : ", not fused");
    }
  }
  return testing::AssertionSuccess();
}

struct Compiled::Impl {
  Impl(const Model& model, const cpu::Device& target, const Options& options)
      : device(target),
        plan(std::make_shared<runtime::Plan>(make_plan(model, target, options))),
        session(plan, device,
                {options.threads,
                 std::make_shared<runtime::Communicator>(std::move(runtime::connect_threads(1).front()),
                                                         runtime::Communicator::Seconds())}) {}

  static runtime::Plan make_plan(const Model& model, const cpu::Device& device, const Options& options) {
    ir::Remarks remarks;
    passes::PassManager manager(remarks, {}, passes::PassManager::Verify::kEachPass);
    passes::Optimized optimized =
        passes::optimize(frontend::import_model(frontend::ModelSource::of_file(model.path())),
                         {.precision = {.activations = options.activations}}, manager);
    const auto [rows, columns, depth] = options.tile;
    return schedule::make_plans(std::move(optimized.shards), device,
                                {.tuning = {.k_splits = options.k_splits,
                                            .tile_rows = rows,
                                            .tile_columns = columns,
                                            .tile_depth = depth,
                                            .uses_winograd = true}},
                                remarks)
        .front();
  }

  cpu::Device device;
  std::shared_ptr<const runtime::Plan> plan;
  runtime::Session session;
};

Compiled::Compiled(const Model& model, const cpu::Device& device, const Options& options)
    : impl_(std::make_unique<Impl>(model, device, options)) {}

Compiled::~Compiled() = default;

void Compiled::save(const std::filesystem::path& path) const { runtime::save_plan({*impl_->plan}, {}, path); }

Tensor Compiled::run(const Tensors& inputs) {
  std::vector<ir::TensorView> views;
  for (const Tensor& input : inputs) views.push_back(api::view_of(input));
  std::vector<ir::Tensor> outputs;
  for (const ir::Extents& shape : impl_->session.output_shapes(views)) {
    const ir::Tensor& output = outputs.emplace_back(
        ir::Tensor::allocate(impl_->plan->signature.outputs[outputs.size()].type.element, shape));
    std::fill_n(output.data, ir::byte_count(output.type, shape), std::byte{0xFF});
  }
  impl_->session.bind(views, std::vector<ir::TensorView>(outputs.begin(), outputs.end()));
  impl_->session.execute();
  return api::to_public(outputs.front());
}

}  // namespace tilefuse::test
