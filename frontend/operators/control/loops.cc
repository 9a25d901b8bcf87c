// Loop and Scan.
#include "frontend/operators/common/loops.h"

#include <algorithm>
#include <ranges>

#include "frontend/operators/common/sequences.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/control.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;
using ir::Values;

// A loop's counter or condition, which is a scalar in the IR, with as many axes as the body declares for it.
Value* as_declared(NodeView& inner, Value* scalar, const OnnxValueInfo& declared, size_t usual_rank) {
  return inner.reshape(scalar, ir::Shape(declared.shape ? declared.shape->size() : usual_rank, 1));
}

Results loop(NodeView& node) {
  const auto source = node.attribute<Subgraph>("body");
  const std::span declared(source.declared_inputs);
  Value* turns = node.optional_input(0);
  Value* condition = node.optional_input(1);
  LoopSketch sketch{.most_turns = turns ? node.reshape(turns, {}) : node.sizes({}, {INT64_MAX}),
                    .condition = condition ? node.reshape(condition, {}) : truth(node),
                    .invariants = source.captures};
  const size_t own = std::max<size_t>(node.input_count(), ir::Loop::kFirstCarried);
  if (declared.size() != own)
    fail(ErrorKind::kInvalidModel, "its graph has {} inputs, not {}", declared.size(), own);
  for (size_t i = ir::Loop::kFirstCarried; i < own; ++i)
    sketch.carried.push_back(declared[i].is_optional ? as_optional(node, node.value(i)) : node.value(i));

  sketch.spell = [&](Turn& turn) {
    OnnxValues arguments{
        as_declared(turn.node, turn.number, declared[0], 0),
        as_declared(turn.node, turn.condition, declared[1], condition ? condition->rank() : 0)};
    arguments.insert(arguments.end(), turn.carried.begin(), turn.carried.end());
    return turn.node.inline_graph(source, arguments, turn.invariants);
  };
  return add_loop(node, sketch);
}

// The axis and the direction of each of Scan's inputs, or of each of its outputs.
class ScanOrder {
 public:
  ScanOrder(NodeView& node, std::string_view side, size_t count) : node_(node) {
    for (auto [list, what] : {std::pair{&axes_, "axes"}, std::pair{&directions_, "directions"}}) {
      const std::string name = fmt::format("scan_{}_{}", side, what);
      *list = node.optional_attribute<ir::Axes>(name).value_or(ir::Axes(count));
      if (list->size() != count)
        fail(ErrorKind::kInvalidModel, "its {} has {} entries, not {}", name, list->size(), count);
    }
  }

  int64_t axis(size_t i, const Value* value) const { return resolve_axis(axes_[i], value->rank()); }
  Value* oriented(size_t i, Value* value) const {
    const Size length = value->shape()[axis(i, value)];
    return directions_[i] == 0 ? value
                               : node_.add(ir::Slice{axis(i, value), length - 1, length, -1}, {value});
  }

 private:
  NodeView& node_;
  ir::Axes axes_;
  ir::Axes directions_;
};

size_t count_states(NodeView& node, size_t inputs, int64_t scanned) {
  if (scanned < 1 || std::cmp_greater(scanned, inputs) || inputs - scanned > node.output_count())
    fail(ErrorKind::kInvalidModel, "it cannot scan {} of its {} inputs", scanned, inputs);
  return inputs - scanned;
}

Results scan(NodeView& node) {
  const auto source = node.attribute<Subgraph>("body");
  const Values given = node.inputs();
  const auto scanned = node.attribute<int64_t>("num_scan_inputs");
  const size_t states = count_states(node, given.size(), scanned);
  const ScanOrder reading(node, "input", scanned);
  const ScanOrder writing(node, "output", node.output_count() - states);

  const Size turns = given.back()->shape()[reading.axis(scanned - 1, given.back())];
  LoopSketch sketch{node.sizes({}, {turns}), truth(node), OnnxValues(given.begin(), given.end() - scanned)};
  for (int64_t i = 0; i < scanned; ++i) {
    Value* input = reading.oriented(i, given[states + i]);
    node.require_equal(input->shape()[reading.axis(i, input)], turns, "its scanned inputs differ in length");
    sketch.invariants.emplace_back(input);
  }
  sketch.invariants.insert(sketch.invariants.end(), source.captures.begin(), source.captures.end());

  sketch.spell = [&](Turn& turn) {
    OnnxValues arguments = turn.carried;
    for (int64_t i = 0; i < scanned; ++i) {
      Value* input = std::get<Value*>(turn.invariants[i]);
      arguments.emplace_back(turn.node.add(ir::Gather{reading.axis(i, input)}, {input, turn.number}));
    }
    OnnxValues outputs =
        turn.node.inline_graph(source, arguments, {turn.invariants.begin() + scanned, turn.invariants.end()});
    if (outputs.size() != node.output_count())
      fail(ErrorKind::kInvalidModel, "its body has {} outputs, not {}", outputs.size(), node.output_count());
    outputs.emplace(outputs.begin(), turn.condition);
    return outputs;
  };
  Values results = tensors_in(add_loop(node, sketch));
  for (size_t i = 0; states + i < results.size(); ++i) {
    Value*& stacked = results[states + i];
    ir::Axes order = ir::all_axes(stacked->rank());
    std::rotate(order.begin(), order.begin() + 1, order.begin() + writing.axis(i, stacked) + 1);
    stacked = writing.oriented(i, node.add(ir::Transpose{order}, {stacked}));
  }
  return results;
}

// With zeros after its last row, up to this many.
Value* padded(NodeView& node, Value* x, const Size& rows) {
  ir::Shape missing = x->shape();
  missing.front() = rows - missing.front();
  return node.add(ir::Concat{0}, {x, node.add(ir::Broadcast{missing}, {node.scalar(0, x)})});
}

// Before opset 9, every operand has a batch axis, and each sequence of the batch may have its own length.
Results batched_scan(NodeView& node) {
  const auto source = node.attribute<Subgraph>("body");
  const auto scanned = node.attribute<int64_t>("num_scan_inputs");
  const std::optional<ir::Axes> directions = node.optional_attribute<ir::Axes>("directions");
  OnnxValues operands;
  for (size_t i = 1; i < node.input_count(); ++i) operands.emplace_back(node.input(i));
  const size_t states = count_states(node, operands.size(), scanned);
  const Value* last = std::get<Value*>(operands.back());
  if (last->rank() < 2) fail(ErrorKind::kInvalidModel, "it cannot scan {}", last->type());

  LoopSketch sketch{node.sizes({}, {last->shape().front()}), truth(node), {}, operands};
  sketch.invariants.emplace_back(node.optional_input(0));
  sketch.invariants.insert(sketch.invariants.end(), source.captures.begin(), source.captures.end());
  sketch.spell = [&](Turn& turn) {
    NodeView& inner = turn.node;
    const auto own = [&](size_t i) {
      return inner.add(ir::Gather{0}, {std::get<Value*>(turn.invariants[i]), turn.number});
    };
    Values inputs;
    for (size_t i = 0; i < operands.size(); ++i) inputs.push_back(own(i));
    const Size longest = inputs.back()->shape().front();
    if (!is_omitted(turn.invariants[operands.size()])) {
      const Size length = inner.size_in(own(operands.size()), "length");
      for (Value*& input : inputs | std::views::drop(states))
        input = inner.add(ir::Slice{0, 0, length}, {input});
    }
    Subgraph body = source;
    body.captures.assign(turn.invariants.end() - std::ssize(source.captures), turn.invariants.end());
    OnnxAttributes attributes{{"body", body}, {"num_scan_inputs", scanned}};
    if (directions) attributes["scan_input_directions"] = *directions;
    Values outputs = spell_all(inner, "Scan", inputs, attributes, node.output_count());
    for (Value*& output : outputs | std::views::drop(states)) output = padded(inner, output, longest);
    outputs.insert(outputs.begin(), turn.condition);
    return as_values(outputs);
  };
  return add_loop(node, sketch);
}

}  // namespace

OperatorTable loop_operators() {
  return {{"Loop", loop},
          {"Scan", [](NodeView& node) { return node.opset() < 9 ? batched_scan(node) : scan(node); }}};
}

}  // namespace tilefuse::frontend
