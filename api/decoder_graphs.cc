#include "api/decoder_graphs.h"

#include <ranges>

#include "ir/paged_inputs.h"
#include "passes/driver/extract.h"
#include "passes/stages.h"
#include "support/error.h"

namespace tilefuse::api {
namespace {

using Role = ir::DecoderPorts::Role;

constexpr int64_t kProbeLength = 3;

ir::Tensor integers(const ir::Type& type, const ir::Extents& shape, int64_t first, int64_t step) {
  const ir::Tensor tensor = ir::Tensor::allocate(type.element, shape);
  ir::for_each_index(shape, [&](const ir::Extents& index) {
    tensor.set(index, ir::Scalar::integer(first + step * (index.empty() ? 0 : index.back())));
  });
  return tensor;
}

// One short prompt, of which only the tokens and the encoder's result are unknown.
frontend::ImportOptions first_step(const ir::Signature& signature, const ir::DecoderPorts& ports) {
  frontend::ImportOptions changes;
  for (const auto [port, input] : std::views::zip(signature.inputs, ports.inputs)) {
    const auto& [name, type] = port;
    ir::Extents shape;
    for (const ir::Size& size : type.shape) shape.push_back(size.constant().value_or(shape.empty() ? 1 : 0));
    const ir::Extents row = type.rank() == 1 ? ir::Extents{kProbeLength} : ir::Extents{1, kProbeLength};
    switch (input.role) {
      case Role::kTokens: changes.shapes[name] = {1, kProbeLength}; break;
      case Role::kMask: changes.fixed_inputs[name] = integers(type, row, 1, 0); break;
      case Role::kPositions:
      case Role::kCachePositions: changes.fixed_inputs[name] = integers(type, row, 0, 1); break;
      case Role::kUsesCache:
      case Role::kPast: changes.fixed_inputs[name] = integers(type, shape, 0, 0); break;
      case Role::kFromEncoder:
        std::vector<Dim>& dims = changes.shapes[name] = {1, "positions"};
        if (type.rank() == 3) dims.push_back(type.shape[2].constant() ? Dim(shape[2]) : Dim("width"));
    }
  }
  return changes;
}

void require_causal(const ir::Graph& first_branch, size_t logits) {
  ir::Graph graph = passes::extract(first_branch, {&passes::outputs_of(first_branch)[logits], 1});
  ir::Remarks unread;
  passes::PassManager manager(unread);
  passes::canonicalize(graph, manager);
  passes::fuse(graph, {}, manager);
  passes::require_causal_start(graph, kProbeLength);
}

}  // namespace

PageableGraphs pageable_graphs(const ir::Graph& whole, const ir::DecoderPorts& ports,
                               const Reimport& reimport) {
  const ir::Signature& signature = whole.signature();
  const auto step_of = [&](const ir::Graph& graph) {
    std::vector<passes::Output> kept;
    for (const auto [position, output] : std::views::enumerate(passes::outputs_of(graph))) {
      const auto hands_it_on = [&](const ir::DecoderPorts::Input& input) {
        return input.present == static_cast<size_t>(position) && !input.is_written_once;
      };
      if (std::cmp_equal(position, ports.logits) || std::ranges::any_of(ports.inputs, hands_it_on))
        kept.push_back(output);
    }
    return passes::extract(graph, kept);
  };
  const auto branch = [&](const frontend::ImportOptions& changes) {
    try {
      return reimport(changes);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kOutOfMemory) throw;
      passes::refuse_paging("it does not take a short prompt: {}", error.what());
    }
  };
  if (!ports.has(Role::kPast)) {
    try {
      require_causal(branch(first_step(signature, ports)), ports.logits);
    } catch (const passes::Unpageable& doubt) {
      fail(ErrorKind::kUnsupported, "it has no cache to page, and is no decoder: {}", doubt.what());
    }
    passes::refuse_paging("it has no past, so it reads the whole sequence for each token");
  }
  if (!ports.has(Role::kUsesCache)) {
    if (ports.has(Role::kFromEncoder))
      passes::refuse_paging("it reads an encoder's result, but is not Optimum's decoder_model_merged.onnx");
    return {step_of(whole)};
  }

  const ir::Graph first = branch(first_step(signature, ports));
  require_causal(first, ports.logits);
  frontend::ImportOptions later;
  std::vector<passes::Output> projections;
  for (const auto [port, input] : std::views::zip(signature.inputs, ports.inputs)) {
    if (input.role == Role::kUsesCache)
      later.fixed_inputs[port.name] =
          integers(port.type, port.type.rank() == 0 ? ir::Extents() : ir::Extents{1}, 1, 0);
    if (input.is_written_once) projections.push_back({port.name, first.outputs()[input.present.value()]});
  }
  PageableGraphs graphs{step_of(branch(later)), true};
  if (projections.empty()) return graphs;
  graphs.entries.push_back(
      {std::string(ir::paged::kProject), passes::extract(first, projections, passes::KeptInputs::kNeeded)});
  if (std::ranges::contains(graphs.entries.back().graph.signature().inputs, "input_ids", &ir::Port::name))
    passes::refuse_paging("what it keeps of its encoder's result depends on its own tokens");
  return graphs;
}

}  // namespace tilefuse::api
