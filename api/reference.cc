#include <fmt/ranges.h>

#include "api/compiling.h"
#include "api/running.h"
#include "ir/graph/interpreter.h"
#include "ir/ops/collective.h"
#include "support/launcher.h"

namespace tilefuse {
namespace {

// A reference goes on using a model's data, so it cannot leave that in files that may change.
struct CopiedFiles {
  std::vector<std::filesystem::path> paths;

  FileOpener opener() {
    return [this](const std::filesystem::path& path) {
      SharedBytes contents = read_file(path);
      paths.push_back(std::filesystem::absolute(path));
      return contents;
    };
  }
};

std::vector<Tensor> interpret(const ir::Graph& graph, std::span<const Tensor> inputs,
                              const ir::RandomState& random, const ir::GatherRanks& gather_ranks) {
  std::vector<ir::TensorView> views;
  for (const Tensor& input : inputs) views.push_back(api::view_of(input));
  std::vector<Tensor> outputs;
  for (const ir::Tensor& output : ir::interpret(graph, views, random, gather_ranks))
    outputs.push_back(api::to_public(output));
  return outputs;
}

std::vector<ir::Tensor> gather_alone(const ir::Node& /*node*/, const ir::TensorView& own) {
  refuse_to_run_alone("the model has an all-reduce");
  return {ir::Tensor{own}};
}

std::vector<ir::Tensor> gather(runtime::Communicator& communicator, const ir::Node& node,
                               const ir::TensorView& own) {
  if (communicator.world().size == 1) return gather_alone(node, own);
  const ir::AllReduce& op = *node.op().as<ir::AllReduce>();
  const auto handshake = runtime::Handshake::of(
      runtime::Handshake::kAnyPlan, "at the reference's collective {}, the {} of {}[{}]", op.sequence,
      op.reduction, own.type, fmt::join(own.shape, ", "));
  std::vector<ir::Tensor> parts;
  for (const std::string& bytes :
       communicator.all_gather(handshake, ir::Tensor{own}.dense_bytes().text(), ir::describe(node.origins))) {
    const ir::Tensor& part = parts.emplace_back(ir::Tensor::allocate(own.type, own.shape));
    bytes.copy(reinterpret_cast<char*>(part.data), ir::byte_count(own.type, own.shape));
  }
  return parts;
}

}  // namespace

struct Reference::Impl {
  Impl(ir::Graph imported, ModelInfo info, CopiedFiles files, std::optional<uint64_t> seed)
      : graph(std::move(imported)),
        model(std::move(info)),
        sources(std::move(files.paths)),
        inputs(api::to_public(graph.signature().inputs)),
        outputs(api::to_public(graph.signature().outputs)),
        series(std::make_shared<runtime::RandomSeries>(seed)) {}

  ir::Graph graph;
  ModelInfo model;
  std::vector<std::filesystem::path> sources;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::shared_ptr<runtime::RandomSeries> series;
};

Reference::Reference(const std::filesystem::path& model, const ModelOptions& options,
                     std::optional<uint64_t> seed) {
  CopiedFiles files;
  frontend::ImportState state;
  ir::Graph graph =
      api::read_graph(frontend::ModelSource::of_file(model, files.opener()), options, files.opener(), state);
  impl_ = std::make_shared<const Impl>(std::move(graph), std::move(state.model), std::move(files), seed);
}

Reference::Reference(std::span<const std::byte> model, const ModelOptions& options,
                     std::optional<uint64_t> seed) {
  CopiedFiles files;
  frontend::ImportState state;
  ir::Graph graph = api::read_graph(api::source_of(model), options, files.opener(), state);
  impl_ = std::make_shared<const Impl>(std::move(graph), std::move(state.model), std::move(files), seed);
}

const ModelInfo& Reference::model() const { return impl_->model; }
const std::vector<TensorInfo>& Reference::inputs() const { return impl_->inputs; }
const std::vector<TensorInfo>& Reference::outputs() const { return impl_->outputs; }
const std::vector<std::filesystem::path>& Reference::sources() const { return impl_->sources; }

std::vector<Tensor> Reference::run(std::span<const Tensor> inputs) const {
  return interpret(impl_->graph, inputs, impl_->series->advance(1), gather_alone);
}

std::vector<Tensor> Reference::run(std::span<const Tensor> inputs, const Communicator& communicator) const {
  runtime::Communicator& ranks = *communicator.impl_;
  return runtime::aborting_on_failure(&ranks, [&] {
    const ir::RandomState random = runtime::RandomSource(impl_->series, &ranks).next();
    return interpret(impl_->graph, inputs, random, [&](const ir::Node& node, const ir::TensorView& own) {
      return gather(ranks, node, own);
    });
  });
}

}  // namespace tilefuse
