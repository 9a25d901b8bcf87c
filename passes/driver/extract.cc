#include "passes/driver/extract.h"

#include <algorithm>
#include <ranges>

namespace tilefuse::passes {

using ir::Node;
using ir::Value;

std::vector<Output> outputs_of(const ir::Graph& graph) {
  std::vector<Output> outputs;
  for (const auto [port, value] : std::views::zip(graph.signature().outputs, graph.outputs()))
    outputs.push_back({port.name, value});
  return outputs;
}

ir::Graph extract(const ir::Graph& graph, std::span<const Output> outputs, KeptInputs inputs) {
  const ir::Signature& signature = graph.signature();
  const size_t input_symbols = signature.input_symbol_count();
  const std::vector<Node*> nodes = graph.sorted_nodes({});
  std::vector<bool> needed(graph.value_count());
  for (const Output& output : outputs) needed[output.value->number()] = true;
  const auto is_needed = [&](const Node* node) {
    return std::ranges::any_of(node->outputs(),
                               [&](const Value* output) -> bool { return needed[output->number()]; });
  };
  const auto spread_needs = [&] {
    for (const Node* node : std::views::reverse(nodes) | std::views::filter(is_needed)) {
      for (const Value* input : node->inputs()) needed[input->number()] = true;
    }
  };
  spread_needs();
  const bool has_controls =
      std::ranges::any_of(graph.controls(), is_needed) || std::ranges::any_of(nodes, [&](const Node* node) {
        return is_needed(node) && symbol_count(node->op().attributes()) > input_symbols;
      });
  for (const Node* control : graph.controls()) needed[control->output()->number()] = has_controls;
  spread_needs();

  ir::Graph part;
  part.signature().symbols = signature.symbols;
  if (!has_controls) part.signature().symbols.resize(input_symbols);
  for (const ir::Check& check : signature.checks.all()) {
    if (check.symbol_count <= part.signature().symbols.size()) part.signature().checks.add(check);
  }
  ir::Values copies(graph.value_count());
  const auto copy_of = [&](const Value* value) {
    Value*& own = copies[value->number()];
    return own ? own : own = part.add_constant(*value->constant());
  };
  for (const auto [port, input] : std::views::zip(signature.inputs, graph.inputs())) {
    if (inputs == KeptInputs::kAll || needed[input->number()] || !ir::fixed(input->shape()))
      copies[input->number()] = part.add_input(port.name, port.type);
  }
  for (const Node* node : nodes | std::views::filter(is_needed)) {
    Node* twin = part.add_node(node->op(),
                               std::ranges::to<ir::Values>(node->inputs() | std::views::transform(copy_of)),
                               node->origins);
    for (const ir::Graph& body : node->bodies) twin->bodies.push_back(body.clone());
    for (const auto [from, to] : std::views::zip(node->outputs(), twin->outputs()))
      copies[from->number()] = to;
  }
  for (const auto& [name, value] : outputs) part.add_output(name, copy_of(value));
  return part;
}

}  // namespace tilefuse::passes
