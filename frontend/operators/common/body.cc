#include "frontend/operators/common/body.h"
#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "ir/ops/collective.h"
#include "ir/ops/control.h"
#include "ir/ops/random.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;

// Whether a value is a constant, or a few steps from constants, as a transposed or dequantized weight is.
// Such a value is made again inside a body, where the passes can see what it is.
bool is_weight(const Value* value, int steps = 4) {
  const ir::Node* node = value->producer();
  if (!node) return value->constant() != nullptr;
  if (node->op().as<ir::Random>()) return false;  // Inside a loop it would draw anew in each turn.
  return steps > 0 && node->outputs().size() == 1 && !ir::is_control(node->op()) &&
         !ir::is_collective(node->op()) && ir::symbol_count(node->op().attributes()) == 0 &&
         std::ranges::all_of(node->inputs(), [&](const Value* input) { return is_weight(input, steps - 1); });
}

}  // namespace

void append_variables(ir::Values& inputs, size_t first, const OnnxValues& values) {
  for (Value* value : tensors_in(values)) {
    if (!is_weight(value) && !std::ranges::contains(inputs | std::views::drop(first), value))
      inputs.push_back(value);
  }
}

Body::Body(const ir::Values& outer, const Varying& varying, std::string_view prefix) : outer_(outer) {
  std::map<Size, Size> inner_sizes;
  for (size_t input = 0; input < outer.size(); ++input) {
    ir::Type type = outer[input]->type();
    for (size_t axis = 0; axis < type.rank(); ++axis) {
      Size& size = type.shape[axis];
      if (varying.contains({input, axis})) {
        size = graph.signature().add_symbol(
            fmt::format("{}.carried{}[{}]", prefix, input - ir::Loop::kFirstCarried, axis));
      } else if (!size.constant()) {
        const auto [entry, is_new] = inner_sizes.try_emplace(size);
        if (is_new) {
          outer_sizes_[static_cast<int>(graph.signature().symbols.size())] = size;
          entry->second = graph.signature().add_symbol(format_as(size));
        }
        size = entry->second;
      }
    }
    graph.add_input(fmt::format("operand {}", input), type);
  }
}

OnnxValues Body::invariants(const OnnxValues& outer, size_t first) {
  return with_tensors(outer, [&](const Value* value) {
    if (is_weight(value)) return copy_of_weight(value);
    return graph.inputs()[std::ranges::find(outer_ | std::views::drop(first), value) - outer_.begin()];
  });
}

void Body::finish(const ir::Values& outputs) {
  for (Value* output : outputs) graph.add_output(fmt::format("result {}", graph.outputs().size()), output);
  graph.erase_dead_code();
}

std::optional<Size> Body::outside(const Size& size) const {
  Size total = size.constant_term();
  for (const Size::Term& term : size.terms()) {
    Size product = term.coefficient;
    for (const auto& atom : term.factors) {
      const auto found =
          atom->kind == Size::Atom::Kind::kSymbol ? outer_sizes_.find(atom->symbol) : outer_sizes_.end();
      if (found == outer_sizes_.end()) return std::nullopt;
      product = product * found->second;
    }
    total = total + product;
  }
  return total;
}

Value* Body::outside(const Value* inner) const {
  const auto input = std::ranges::find(graph.inputs(), inner);
  return input == graph.inputs().end() ? nullptr : outer_[input - graph.inputs().begin()];
}

Value* Body::copy_of_weight(const Value* weight) {
  if (weight->constant()) return graph.add_constant(*weight->constant());
  const ir::Node& node = *weight->producer();
  ir::Values inputs;
  for (const Value* input : node.inputs()) inputs.push_back(copy_of_weight(input));
  return graph.add(node.op(), inputs, node.origins);
}

}  // namespace tilefuse::frontend
