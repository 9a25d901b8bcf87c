#include <fmt/ranges.h>

#include "api/compiling.h"
#include "api/running.h"
#include "ir/interpreter.h"
#include "ir/ops/collective.h"

namespace tilefuse {
namespace {

std::vector<Tensor> interpret(const ir::Graph& graph, std::span<const Tensor> inputs,
                              const ir::RandomState& random, const ir::GatherRanks& gather_ranks) {
  std::vector<ir::TensorView> views;
  for (const Tensor& input : inputs) views.push_back(api::view_of(input));
  std::vector<Tensor> outputs;
  for (const ir::Tensor& output : ir::interpret(graph, views, random, gather_ranks))
    outputs.push_back(api::to_public(output));
  return outputs;
}

std::vector<ir::Tensor> gather(runtime::Communicator& communicator, const ir::Node& node,
                               const ir::TensorView& own) {
  const ir::AllReduce& op = *node.op().as<ir::AllReduce>();
  const auto agenda =
      runtime::Agenda::of(runtime::Agenda::kAnyPlan, "at the reference's collective {}, the {} of {}[{}]",
                          op.sequence, op.reduction, own.type, fmt::join(own.shape, ", "));
  std::vector<ir::Tensor> parts;
  for (const std::string& bytes :
       communicator.all_gather(agenda, ir::Tensor{own}.dense_bytes().text(), ir::describe(node.origins))) {
    const ir::Tensor& part = parts.emplace_back(ir::Tensor::allocate(own.type, own.shape));
    bytes.copy(reinterpret_cast<char*>(part.data), ir::byte_count(own.type, own.shape));
  }
  return parts;
}

}  // namespace

struct Reference::Impl {
  Impl(ir::Graph imported, std::optional<uint64_t> seed)
      : graph(std::move(imported)),
        inputs(api::to_public(graph.signature().inputs)),
        outputs(api::to_public(graph.signature().outputs)),
        series(std::make_shared<runtime::RandomSeries>(seed)) {}

  ir::Graph graph;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::shared_ptr<runtime::RandomSeries> series;
};

Reference::Reference(const std::filesystem::path& model, const ModelOptions& options,
                     std::optional<uint64_t> seed)
    : impl_(std::make_shared<const Impl>(api::read_graph(frontend::ModelSource::of_file(model), options),
                                         seed)) {}

Reference::Reference(std::span<const std::byte> model, const ModelOptions& options,
                     std::optional<uint64_t> seed)
    : impl_(std::make_shared<const Impl>(api::read_graph(api::source_of(model), options), seed)) {}

const std::vector<TensorInfo>& Reference::inputs() const { return impl_->inputs; }
const std::vector<TensorInfo>& Reference::outputs() const { return impl_->outputs; }

std::vector<Tensor> Reference::run(std::span<const Tensor> inputs) const {
  return interpret(impl_->graph, inputs, impl_->series->advance(1), {});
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
