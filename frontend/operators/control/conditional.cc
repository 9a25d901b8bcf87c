// If. A branch becomes a graph of its own, unless the condition is known or the plan is specialized on it.
#include <algorithm>
#include <array>
#include <ranges>

#include "frontend/operators/common/body.h"
#include "frontend/operators/common/growth.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/sequences.h"
#include "frontend/operators/registry.h"
#include "ir/graph/folding.h"
#include "ir/ops/control.h"
#include "ir/ops/indexing.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using ir::Values;

struct Branch {
  Body body;
  std::optional<OnnxValues> outputs = std::nullopt;  // Missing if it cannot run on operands of these shapes.
};

OnnxValues counted(const NodeView& node, OnnxValues outputs) {
  if (outputs.size() != node.output_count())
    fail(ErrorKind::kInvalidModel, "a branch has {} outputs, not {}", outputs.size(), node.output_count());
  return outputs;
}

std::vector<size_t> ranks_of(const Values& tensors) {
  return std::ranges::to<std::vector>(tensors | std::views::transform(&Value::rank));
}

// The part outside that a branch has only passed on, if any.
std::optional<Sequence::Part> passed_on(const Body& body, const Sequence::Part& part) {
  if (const auto* item = std::get_if<Value*>(&part)) {
    Value* outer = body.outside(*item);
    return outer ? std::optional<Sequence::Part>(outer) : std::nullopt;
  }
  const auto& [data, index, items] = std::get<Packed>(part);
  const Packed outer{body.outside(data), body.outside(index), items};
  return outer.data && outer.index ? std::optional<Sequence::Part>(outer) : std::nullopt;
}

// Takes from two sequences the parts that both start with, and gives them as they are outside. Copying those
// would make a loop that appends in some turns take quadratic time.
Sequence take_shared_start(const std::array<Branch, 2>& branches, Sequence& a, Sequence& b) {
  Sequence shared{a.element};
  for (const auto [one, other] : std::views::zip(a.parts, b.parts)) {
    const std::optional<Sequence::Part> outer = passed_on(branches[0].body, one);
    if (!outer || outer != passed_on(branches[1].body, other)) break;
    shared.parts.push_back(*outer);
  }
  for (Sequence* sequence : {&a, &b})
    sequence->parts.erase(sequence->parts.begin(), sequence->parts.begin() + std::ssize(shared.parts));
  return shared;
}

// The same for two tensors that only append to one from outside. The growth has no pieces yet.
std::optional<Growth> take_shared_start(std::array<NodeView, 2>& inner, const std::array<Branch, 2>& branches,
                                        Value*& a, Value*& b) {
  const std::array growths{growth_of(a), growth_of(b)};
  Value* base = branches[0].body.outside(growths[0].base);
  const std::optional<int64_t> axis = growths[0].axis ? growths[0].axis : growths[1].axis;
  if (!axis || !base || base != branches[1].body.outside(growths[1].base) ||
      growths[1].axis.value_or(*axis) != axis)
    return std::nullopt;
  a = growths[0].gain(inner[0], *axis);
  b = growths[1].gain(inner[1], *axis);
  return Growth{base, axis};
}

// What precedes a result of the If.
using Start = std::variant<std::monostate, Growth, Sequence>;

// Gives the same form to an output of each branch.
Start conform(NodeView& node, std::array<Branch, 2>& branches, OnnxValue& a, OnnxValue& b) {
  std::array inner{node.within(branches[0].body.graph), node.within(branches[1].body.graph)};
  if (std::holds_alternative<Optional>(a) || std::holds_alternative<Optional>(b)) {
    a = as_optional(inner[0], a);
    b = as_optional(inner[1], b);
  }
  if (a.index() != b.index())
    fail(ErrorKind::kInvalidModel, "its branches give {} and {}", kind_of(a), kind_of(b));
  if (std::holds_alternative<Maps>(a)) fail(ErrorKind::kUnsupported, "a branch cannot give maps");
  Sequence* first = sequence_in(a);
  Sequence* second = sequence_in(b);
  if (auto* tensor = std::get_if<Value*>(&a)) {
    if (const std::optional<Growth> start = take_shared_start(inner, branches, *tensor, std::get<Value*>(b)))
      return *start;
  }
  if (!first) return {};

  Sequence start = take_shared_start(branches, *first, *second);
  const std::optional<Values> items = items_of(*first);
  if (!items || items.transform(ranks_of) != items_of(*second).transform(ranks_of)) {
    std::array parts{pack(inner[0], *first), pack(inner[1], *second)};
    parts[0].items = parts[0].items.joined(parts[1].items);
    first->parts = {parts[0]};
    second->parts = {parts[1]};
  }
  return start;
}

Values add_if(NodeView& node, const Values& inputs, std::array<Branch, 2>& branches) {
  auto& [first, second] = branches;
  for (Branch& branch : branches) branch.body.finish(tensors_in(branch.outputs.value()));
  ir::If op;
  for (const auto [a, b] : std::views::zip(first.body.graph.outputs(), second.body.graph.outputs())) {
    if (a->element() != b->element())
      fail(ErrorKind::kInvalidModel, "its branches give {} and {}, but must keep to one type", a->type(),
           b->type());
    ir::Type& result = op.results.emplace_back(a->element());
    for (const auto [one, other] : std::views::zip(a->shape(), b->shape())) {
      const std::optional<ir::Size> size = first.body.outside(one);
      result.shape.push_back(size && size == second.body.outside(other) ? *size : node.new_symbol());
    }
  }
  if (op.results.empty()) return {};
  std::vector<ir::Graph> graphs;
  for (Branch& branch : branches) graphs.push_back(std::move(branch.body.graph));
  return node.add_control(op, inputs, std::move(graphs));
}

Results conditional(NodeView& node) {
  Value* condition = node.reshape(node.input(0), {});
  const std::array sources{node.attribute<Subgraph>("then_branch"), node.attribute<Subgraph>("else_branch")};
  require_type(condition, "condition", {ElementType::kBool});
  const auto take = [&](bool is_true) {
    const Subgraph& source = sources[is_true ? 0 : 1];
    return counted(node, node.inline_graph(source, {}, source.captures));
  };
  const auto specialize = [&](bool usually) {
    return take(node.guard_rank(1, node.size_in(condition, "condition"), usually, "its condition holds"));
  };
  if (const auto known = ir::known_sizes(*condition); known && known->front().constant())
    return take(known->front() != 0);

  Values inputs{condition};
  for (const Subgraph& source : sources) append_variables(inputs, 0, source.captures);
  std::array branches{Branch{Body(inputs)}, Branch{Body(inputs)}};
  auto& [first, second] = branches;
  for (const auto [branch, source] : std::views::zip(branches, sources)) {
    try {
      branch.outputs =
          node.within(branch.body.graph).inline_graph(source, {}, branch.body.invariants(source.captures, 0));
    } catch (const Error& error) {
      // Exporters put a branch behind a test of the very sizes for which it makes no sense.
      const bool is_invalid =
          error.kind() == ErrorKind::kInvalidModel || error.kind() == ErrorKind::kInvalidArgument;
      if (!is_invalid || (&branch == &second && !first.outputs)) throw;
    }
    if (branch.outputs) counted(node, *branch.outputs);
  }
  if (!first.outputs || !second.outputs) return specialize(first.outputs.has_value());

  std::vector<Start> starts;
  for (auto [a, b] : std::views::zip(*first.outputs, *second.outputs))
    starts.push_back(conform(node, branches, a, b));
  const std::array ranks{ranks_of(tensors_in(*first.outputs)), ranks_of(tensors_in(*second.outputs))};
  // Most often this is how a squeeze of one axis was exported, and that axis does have the size 1.
  if (ranks[0] != ranks[1]) return specialize(ranks[0] < ranks[1]);

  OnnxValues results = with_tensors(*first.outputs, add_if(node, inputs, branches));
  for (auto [result, start] : std::views::zip(results, starts)) {
    if (const auto* growth = std::get_if<Growth>(&start)) {
      result = node.add(ir::Concat{growth->axis.value()}, {growth->base, std::get<Value*>(result)});
    } else if (const auto* sequence = std::get_if<Sequence>(&start)) {
      std::vector<Sequence::Part>& parts = sequence_in(result)->parts;
      parts.insert(parts.begin(), sequence->parts.begin(), sequence->parts.end());
    }
  }
  return results;
}

}  // namespace

OperatorTable conditional_operators() { return {{"If", conditional}}; }

}  // namespace tilefuse::frontend
