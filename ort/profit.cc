#include "ort/profit.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

namespace tilefuse::ort {
namespace {

// Null for an input or a constant.
Ort::ConstNode producer_of(Ort::ConstValueInfo value) { return value.GetProducerNode().node; }

bool is_heavy(Ort::ConstNode node) {
  return is_one_of(node, {"Attention", "Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Gemm", "MatMul",
                          "MatMulInteger", "MatMulNBits"});
}

// The host makes one integer kernel of a node of its own and these around it.
bool belongs_to_hosts_node(Ort::ConstNode node, const std::set<size_t>& own) {
  const auto is_hosts = [&](Ort::ConstNode other) { return other && !own.contains(other.GetId()); };
  if (is_one_of(node, {"QuantizeLinear"})) {
    const auto is_outside = [&](Ort::ConstValueInfo input) {
      return !producer_of(input) || is_hosts(producer_of(input));
    };
    return is_hosts(producer_of(node.GetInputs().front())) &&
           std::ranges::all_of(present(node.GetInputs()), is_outside);
  }
  return is_one_of(node, {"DequantizeLinear"}) && !node.GetOutputs().front().IsGraphOutput() &&
         std::ranges::all_of(node.GetOutputs().front().GetConsumers(),
                             [&](const auto& use) { return is_hosts(use.node); });
}

class DisjointSets {
 public:
  size_t find(size_t item) {
    for (parents_.try_emplace(item, item); parents_[item] != item;)
      item = parents_[item] = parents_[parents_[item]];
    return item;
  }
  void unite(size_t a, size_t b) { parents_[find(a)] = find(b); }

 private:
  std::map<size_t, size_t> parents_;
};

}  // namespace

std::optional<std::string_view> slowness_of(Ort::ConstNode node) {
  const std::vector<Ort::ConstValueInfo> inputs = present(node.GetInputs());
  // On integers these mostly work out a few indices or a mask.
  if (is_one_of(node, {"ScatterElements", "ScatterND"}) && holds_floats(inputs.front()))
    return "the host scatters in place, and tilefuse into a copy";
  const auto is_dequantized = [](Ort::ConstValueInfo input) {
    return producer_of(input) && is_one_of(producer_of(input), {"DequantizeLinear"});
  };
  if (is_one_of(node, {"ConvInteger"}) ||
      (is_one_of(node, {"Conv"}) && std::ranges::all_of(inputs | std::views::take(2), is_dequantized)))
    return "its integer kernel takes in the nodes around it, some of which stay with the host";
  return std::nullopt;
}

Nodes worth_taking(const Nodes& nodes) {
  const auto own = std::ranges::to<std::set>(nodes | std::views::transform(&Ort::ConstNode::GetId));
  Nodes kept = nodes;
  std::erase_if(kept, [&](Ort::ConstNode node) { return belongs_to_hosts_node(node, own); });

  DisjointSets components;
  for (const Ort::ConstNode& node : kept) {
    for (const Ort::ConstValueInfo& input : present(node.GetInputs())) {
      const Ort::ConstNode producer = producer_of(input);
      if (producer && own.contains(producer.GetId())) components.unite(node.GetId(), producer.GetId());
    }
  }
  std::set<size_t> heavy;
  for (const Ort::ConstNode& node : kept | std::views::filter(is_heavy))
    heavy.insert(components.find(node.GetId()));
  std::erase_if(kept, [&](Ort::ConstNode node) { return !heavy.contains(components.find(node.GetId())); });
  return kept;
}

}  // namespace tilefuse::ort
