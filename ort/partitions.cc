#include "ort/partitions.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>

#include "ort/agreement.h"

namespace tilefuse::ort {
namespace {

// The importer says what tilefuse supports, so this cannot fall out of step with it.
std::optional<std::string> refusal_of(Ort::ConstGraph graph, const Nodes& nodes, const FirmInputs& firm) {
  for (const Ort::ConstNode& node : nodes) {
    if (!node.GetEpName().empty()) return "another provider has taken it";
    if (const std::optional<std::string_view> reason = disagreement_on(node)) return std::string(*reason);
  }
  try {
    Submodel::importable(graph, nodes, firm);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  } catch (const Ort::Exception& error) {
    return error.what();
  }
}

}  // namespace

std::vector<Nodes> find_partitions(Ort::ConstGraph graph, const FirmInputs& firm,
                                   const std::function<void(const std::string&)>& on_refusal) {
  const Nodes nodes = graph.GetNodes();  // Each after its inputs.
  const std::set<size_t> extremes = extremes_with_hidden_nan(nodes);
  if (extremes.empty() && !refusal_of(graph, nodes, firm)) return {nodes};
  const auto is_supported = [&](const Nodes& part) {
    const std::optional<std::string> refusal =
        extremes.contains(part.front().GetId())
            ? "the host treats NaN in its own way, and a later node would hide that"
            : refusal_of(graph, part, firm);
    if (refusal)
      on_refusal(part.front().GetOperatorType() + " '" + part.front().GetName() + "': " + *refusal);
    return !refusal;
  };

  // The host and tilefuse take turns, and each node goes in the earliest turn of its side that its inputs
  // allow. No path can then leave a turn and come back to it.
  std::map<std::string, int> turn_of_value;
  std::map<int, Nodes> own_turns;
  for (const Ort::ConstNode& node : nodes) {
    int turn = 0;
    for (const auto& inputs : {node.GetInputs(), node.GetImplicitInputs()}) {
      for (const Ort::ConstValueInfo& input : present(inputs))
        turn = std::max(turn, turn_of_value[input.GetName()]);
    }
    const bool is_own = is_supported({node});
    if (is_own != (turn % 2 == 1)) ++turn;
    if (is_own) own_turns[turn].push_back(node);
    for (const Ort::ConstValueInfo& output : present(node.GetOutputs()))
      turn_of_value[output.GetName()] = turn;
  }

  std::vector<Nodes> partitions;
  std::ranges::copy_if(std::views::values(own_turns), std::back_inserter(partitions), is_supported);
  return partitions;
}

}  // namespace tilefuse::ort
