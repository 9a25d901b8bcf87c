// If, Loop and Scan. A body becomes a graph of its own, whose inputs are all that it reads but weights.
#include "ir/ops/control.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/registry.h"
#include "ir/graph/folding.h"
#include "ir/ops/collective.h"
#include "ir/ops/indexing.h"
#include "ir/ops/random.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;
using ir::Values;

// The axes of a loop's inputs whose sizes change from turn to turn, as (input, axis).
using Varying = std::set<std::pair<size_t, size_t>>;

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

// A nested graph, with an input for each of its node's. Sizes that are equal outside share a symbol inside.
class Body {
 public:
  explicit Body(const Values& outer, const Varying& varying = {}) : outer_(outer) {
    std::map<Size, Size> inner_sizes;
    for (size_t input = 0; input < outer.size(); ++input) {
      ir::Type type = outer[input]->type();
      for (size_t axis = 0; axis < type.rank(); ++axis) {
        Size& size = type.shape[axis];
        if (varying.contains({input, axis})) {
          size = graph.signature().add_symbol(
              fmt::format("carried{}[{}]", input - ir::Loop::kFirstCarried, axis));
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

  // What stands inside for values that are the same in every turn, which are the inputs from `first` on.
  Values invariants(const Values& outer, size_t first) {
    Values inner;
    for (const Value* value : outer) {
      const auto position = std::find(outer_.begin() + static_cast<ptrdiff_t>(first), outer_.end(), value);
      inner.push_back(!value             ? nullptr
                      : is_weight(value) ? copy_of_weight(value)
                                         : graph.inputs()[position - outer_.begin()]);
    }
    return inner;
  }

  void finish(const Values& outputs) {
    for (Value* output : outputs) graph.add_output(fmt::format("result {}", graph.outputs().size()), output);
    graph.erase_dead_code();
  }

  // The size outside, if it is known there beforehand.
  std::optional<Size> outside(const Size& size) const {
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

  ir::Graph graph;

 private:
  Value* copy_of_weight(const Value* weight) {
    if (weight->constant()) return graph.add_constant(*weight->constant());
    const ir::Node& node = *weight->producer();
    Values inputs;
    for (const Value* input : node.inputs()) inputs.push_back(copy_of_weight(input));
    return graph.add(node.op(), inputs, node.origins);
  }

  Values outer_;
  std::map<int, Size> outer_sizes_;  // By the symbol inside.
};

void append_variables(Values& inputs, size_t first, const Values& values) {
  for (Value* value : values) {
    if (value && !is_weight(value) && !std::ranges::contains(inputs | std::views::drop(first), value))
      inputs.push_back(value);
  }
}

void require_alike(const Value* a, const Value* b, std::string_view what) {
  if (a->element() == b->element() && a->rank() == b->rank()) return;
  fail(a->element() == b->element() ? ErrorKind::kUnsupported : ErrorKind::kInvalidModel,
       "{} {} and {}, but must keep to one type and number of axes", what, a->type(), b->type());
}

Results conditional(NodeView& node) {
  Value* condition = node.reshape(node.input(0), {});
  const std::array branches{node.attribute<Subgraph>("then_branch"), node.attribute<Subgraph>("else_branch")};
  require_type(condition, "condition", {ElementType::kBool});
  const auto require_outputs = [&](const Values& outputs) {
    if (outputs.size() != node.output_count())
      fail(ErrorKind::kInvalidModel, "a branch has {} outputs, not {}", outputs.size(), node.output_count());
  };
  if (const auto known = ir::known_sizes(*condition); known && known->front().constant()) {
    const Subgraph& taken = branches[known->front() != 0 ? 0 : 1];
    const Values outputs = node.inline_graph(taken);
    require_outputs(outputs);
    return outputs;
  }

  Values inputs{condition};
  for (const Subgraph& branch : branches) append_variables(inputs, 0, branch.captures);
  std::array bodies{Body(inputs), Body(inputs)};
  for (const auto [body, branch] : std::views::zip(bodies, branches)) {
    body.finish(branch.import(body.graph, {}, body.invariants(branch.captures, 0)));
    require_outputs(body.graph.outputs());
  }

  ir::If op;
  for (const auto [a, b] : std::views::zip(bodies[0].graph.outputs(), bodies[1].graph.outputs())) {
    require_alike(a, b, "its branches give");
    ir::Type& result = op.results.emplace_back(a->element());
    for (size_t axis = 0; axis < a->rank(); ++axis) {
      const std::optional<Size> size = bodies[0].outside(a->shape()[axis]);
      result.shape.push_back(size && size == bodies[1].outside(b->shape()[axis]) ? *size : node.new_symbol());
    }
  }
  std::vector<ir::Graph> graphs;
  for (Body& body : bodies) graphs.push_back(std::move(body.graph));
  return node.add_control(op, inputs, std::move(graphs));
}

// An ir::Loop, and how to spell its body.
struct LoopSketch {
  Values inputs;
  size_t carried;
  std::function<Values(Body&)> spell;
};

Varying all_carried_axes(const LoopSketch& sketch) {
  Varying all;
  for (size_t input = ir::Loop::kFirstCarried; input < ir::Loop::kFirstCarried + sketch.carried; ++input) {
    for (size_t axis = 0; axis < sketch.inputs[input]->rank(); ++axis) all.emplace(input, axis);
  }
  return all;
}

// Known if the loop cannot stop early.
std::optional<Size> number_of_turns(const LoopSketch& sketch, const ir::Graph& body) {
  const Value* goes_on = body.outputs().front();
  while (goes_on->producer_as<ir::Reshape>()) goes_on = goes_on->producer()->input(0);
  const std::optional<ir::Shape> most = ir::known_sizes(*sketch.inputs[ir::Loop::kTurns]);
  const bool takes_all = sketch.inputs[ir::Loop::kCondition]->scalar() == 1 &&
                         (goes_on == body.inputs()[ir::Loop::kCondition] || goes_on->scalar() == 1);
  if (takes_all && most == ir::Shape{INT64_MAX}) fail(ErrorKind::kInvalidModel, "it never ends");
  return takes_all && most ? std::optional(max(most->front(), 0)) : std::nullopt;
}

// Takes each carried size to stay as it starts, and spells the body again whenever that proves wrong.
Body settled_body(const LoopSketch& sketch) {
  for (Varying varying;;) {
    Body body(sketch.inputs, varying);
    Values outputs;
    try {
      outputs = sketch.spell(body);
    } catch (const Error& error) {
      // A branch that the first turn skips may be impossible for its sizes.
      const Varying all = all_carried_axes(sketch);
      if (error.kind() != ErrorKind::kInvalidModel || varying == all) throw;
      varying = all;
      continue;
    }
    if (outputs.size() <= sketch.carried)
      fail(ErrorKind::kInvalidModel, "its body has too few outputs for {} carried values", sketch.carried);
    const size_t known = varying.size();
    for (size_t i = 0; i < sketch.carried; ++i) {
      const Value* before = body.graph.inputs()[ir::Loop::kFirstCarried + i];
      require_alike(before, outputs[1 + i], "a value that it carries is");
      for (size_t axis = 0; axis < before->rank(); ++axis) {
        if (before->shape()[axis] != outputs[1 + i]->shape()[axis])
          varying.emplace(ir::Loop::kFirstCarried + i, axis);
      }
    }
    if (varying.size() > known) continue;
    body.finish(outputs);
    return body;
  }
}

Values add_loop(NodeView& node, const LoopSketch& sketch) {
  Body body = settled_body(sketch);
  ir::Loop op{.carried = static_cast<int64_t>(sketch.carried)};
  std::optional<Size> turns = number_of_turns(sketch, body.graph);
  for (size_t i = 0; i + 1 < body.graph.outputs().size(); ++i) {
    const bool is_carried = i < sketch.carried;
    const Value* inner =
        is_carried ? body.graph.inputs()[ir::Loop::kFirstCarried + i] : body.graph.outputs()[1 + i];
    ir::Type& result = op.results.emplace_back(inner->element());
    if (!is_carried && !turns) turns = node.new_symbol();
    if (!is_carried) result.shape.push_back(*turns);
    for (const Size& size : inner->shape()) {
      const std::optional<Size> known = body.outside(size);
      result.shape.push_back(known ? *known : node.new_symbol());
    }
  }
  std::vector<ir::Graph> graphs;
  graphs.push_back(std::move(body.graph));
  return node.add_control(op, sketch.inputs, std::move(graphs));
}

Value* truth(NodeView& node) {
  return node.constant(ir::Tensor::scalar(ElementType::kBool, ir::Scalar::integer(1)));
}

// A loop's counter or condition, which is a scalar in the IR, with as many axes as the body declares for it.
Value* as_declared(NodeView inner, Value* scalar, const OnnxInput& declared, size_t usual_rank) {
  return inner.reshape(scalar, ir::Shape(declared.shape ? declared.shape->size() : usual_rank, 1));
}

Results loop(NodeView& node) {
  const auto source = node.attribute<Subgraph>("body");
  Value* turns = node.optional_input(0);
  Value* condition = node.optional_input(1);
  LoopSketch sketch{.inputs = {turns ? node.reshape(turns, {}) : node.sizes({}, {INT64_MAX}),
                               condition ? node.reshape(condition, {}) : truth(node)}};
  for (size_t i = ir::Loop::kFirstCarried; i < node.input_count(); ++i)
    sketch.inputs.push_back(node.input(i));
  const size_t own = sketch.inputs.size();
  sketch.carried = own - ir::Loop::kFirstCarried;
  append_variables(sketch.inputs, own, source.captures);
  if (source.declared_inputs.size() != own)
    fail(ErrorKind::kInvalidModel, "its graph has {} inputs, not {}", source.declared_inputs.size(), own);

  sketch.spell = [&](Body& body) {
    Values arguments(body.graph.inputs().begin(), body.graph.inputs().begin() + static_cast<ptrdiff_t>(own));
    const auto declare = [&](size_t input, size_t usual_rank) {
      arguments[input] =
          as_declared(node.within(body.graph), arguments[input], source.declared_inputs[input], usual_rank);
    };
    declare(ir::Loop::kTurns, 0);
    declare(ir::Loop::kCondition, condition ? condition->rank() : 0);
    Values outputs = source.import(body.graph, arguments, body.invariants(source.captures, own));
    if (outputs.empty()) return outputs;
    if (outputs[0]->rank() > 0) outputs[0] = body.graph.add(ir::Reshape{}, {outputs[0]});
    if (outputs[0]->element() != ElementType::kBool)
      fail(ErrorKind::kInvalidModel, "its body's condition is {}, not bool", outputs[0]->element());
    return outputs;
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

Results scan(NodeView& node) {
  if (node.opset() < 9)
    fail(ErrorKind::kUnsupported, "its form of opset 8, with a batch axis, is not supported");
  const auto source = node.attribute<Subgraph>("body");
  const Values given = node.inputs();
  const auto scanned = node.attribute<int64_t>("num_scan_inputs");
  if (scanned < 1 || scanned > std::ssize(given) || given.size() - scanned > node.output_count())
    fail(ErrorKind::kInvalidModel, "it cannot scan {} of its {} inputs", scanned, given.size());
  const size_t carried = given.size() - scanned;
  const ScanOrder reading(node, "input", scanned);
  const ScanOrder writing(node, "output", node.output_count() - carried);

  const Size turns = given.back()->shape()[reading.axis(scanned - 1, given.back())];
  LoopSketch sketch{{node.sizes({}, {turns}), truth(node)}, carried};
  sketch.inputs.insert(sketch.inputs.end(), given.begin(), given.end() - scanned);
  for (int64_t i = 0; i < scanned; ++i) {
    Value* input = sketch.inputs.emplace_back(reading.oriented(i, given[carried + i]));
    node.require_equal(input->shape()[reading.axis(i, input)], turns, "its scanned inputs differ in length");
  }
  const size_t own = sketch.inputs.size();
  append_variables(sketch.inputs, own, source.captures);

  sketch.spell = [&](Body& body) {
    const Values& inputs = body.graph.inputs();
    Values arguments(inputs.begin() + ir::Loop::kFirstCarried, inputs.begin() + static_cast<ptrdiff_t>(own));
    for (int64_t i = 0; i < scanned; ++i) {
      Value*& input = arguments[carried + i];
      input = body.graph.add(ir::Gather{reading.axis(i, input)}, {input, inputs[ir::Loop::kTurns]});
    }
    Values outputs = source.import(body.graph, arguments, body.invariants(source.captures, own));
    if (outputs.size() != node.output_count())
      fail(ErrorKind::kInvalidModel, "its body has {} outputs, not {}", outputs.size(), node.output_count());
    outputs.insert(outputs.begin(), inputs[ir::Loop::kCondition]);
    return outputs;
  };
  Values results = add_loop(node, sketch);
  for (size_t i = 0; carried + i < results.size(); ++i) {
    Value*& stacked = results[carried + i];
    ir::Axes order = ir::all_axes(stacked->rank());
    std::rotate(order.begin(), order.begin() + 1, order.begin() + writing.axis(i, stacked) + 1);
    stacked = writing.oriented(i, node.add(ir::Transpose{order}, {stacked}));
  }
  return results;
}

}  // namespace

OperatorTable control_operators() { return {{"If", conditional}, {"Loop", loop}, {"Scan", scan}}; }

}  // namespace tilefuse::frontend
