#include "ort/provider.h"

#include <fmt/format.h>

#include <memory>

#include "ort/fused_node.h"
#include "support/error.h"
#include "support/node_patterns.h"
#include "support/text.h"

namespace tilefuse::ort {
namespace {

// The same for a partition's nodes in any order.
std::string name_of(const Nodes& nodes) {
  std::set<std::string> values;
  for (const Ort::ConstNode& node : nodes) {
    for (const Ort::ConstValueInfo& output : present(node.GetOutputs())) values.insert(output.GetName());
  }
  return values.empty() ? "" : *values.begin();
}

}  // namespace

Provider::Provider(const OrtSessionOptions* options, const OrtLogger* logger, bool takes_from_bodies)
    : OrtEp{.ort_version_supported = ORT_API_VERSION},
      options_(Options::of(options)),
      logger_(logger),
      takes_from_bodies_(takes_from_bodies),
      unmatched_exclusions_(options_.compile.quantize.exclude) {
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return status_of([&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph** partitions, const OrtNode** nodes, size_t count,
               OrtNodeComputeInfo** results, OrtNode**) noexcept {
    return status_of([&] { static_cast<Provider*>(self)->compile(partitions, nodes, {results, count}); });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** nodes, size_t count) noexcept {
    for (OrtNodeComputeInfo* node : std::span(nodes, count)) delete static_cast<FusedNode*>(node);
  };
}

void Provider::claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
  for (const Ort::ConstNode& node : graph.GetNodes())
    std::erase_if(unmatched_exclusions_,
                  [&](const std::string& pattern) { return names(pattern, node.GetName()); });
  FirmInputs firm;
  is_main_graph_ = !graph.GetParentNode();
  if (is_main_graph_) {
    for (const Ort::ConstValueInfo& input : graph.GetInputs()) firm.insert(input.GetName());
  } else if (!takes_from_bodies_) {
    return;
  }
  // The fallback reads the host's weights.
  const OrtNodeFusionOptions fusion{.ort_version_supported = ORT_API_VERSION,
                                    .drop_constant_initializers = false};
  for (const Partition& partition : find_partitions(graph, firm, options_, logger_)) {
    claimed_[name_of(partition.nodes)] = partition;
    const std::vector<const OrtNode*> nodes(partition.nodes.begin(), partition.nodes.end());
    Ort::ThrowOnError(
        Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(), nodes.size(), &fusion));
    log(logger_, fmt::format("takes a partition of {} nodes", nodes.size()));
  }
}

void Provider::compile(const OrtGraph** partitions, const OrtNode** nodes,
                       std::span<OrtNodeComputeInfo*> results) {
  // Not when claiming, where the host would only log it and go on without tilefuse.
  if (is_main_graph_ && !unmatched_exclusions_.empty())
    fail(ErrorKind::kInvalidArgument, "no node matches the exclusion {}",
         quote(unmatched_exclusions_.front()));
  std::vector<std::unique_ptr<FusedNode>> compiled(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const Ort::ConstGraph graph(partitions[i]);
    const Partition& partition = claimed_.at(name_of(graph.GetNodes()));
    if (partition.failure) std::rethrow_exception(partition.failure);
    compiled[i] =
        std::make_unique<FusedNode>(graph, Ort::ConstNode(nodes[i]), partition.plan, options_.session);
  }
  for (size_t i = 0; i < results.size(); ++i) results[i] = compiled[i].release();
}

}  // namespace tilefuse::ort
