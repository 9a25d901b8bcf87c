#include "frontend/operators/common/loops.h"

#include <algorithm>
#include <ranges>

#include "frontend/operators/common/body.h"
#include "frontend/operators/common/growth.h"
#include "frontend/operators/common/sequences.h"
#include "frontend/operators/common/subgraphs.h"
#include "ir/graph/folding.h"
#include "ir/ops/control.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Loop;
using ir::Size;
using ir::Value;
using ir::Values;

// With each sequence in one part, so that the number of tensors is the same in every turn.
OnnxValues packed(NodeView& node, OnnxValues values) {
  for (OnnxValue& value : values) {
    if (Sequence* sequence = sequence_in(value)) sequence->parts = {pack(node, *sequence)};
  }
  return values;
}

CommonShape* items_in(OnnxValue& value) {
  Sequence* sequence = sequence_in(value);
  return sequence ? &std::get<Packed>(sequence->parts.front()).items : nullptr;
}

// Thrown where a carried value starts in another form than it has after the first turn.
struct FormChange {
  std::string complaint;
};

// Starts from the belief that each carried value keeps its first form, and spells the body again whenever
// that proves wrong.
class LoopBuilder {
 public:
  LoopBuilder(NodeView& node, const LoopSketch& sketch)
      : node_(node),
        sketch_(sketch),
        carried_(packed(node, sketch.carried)),
        invariants_(packed(node, sketch.invariants)),
        first_(tensors_in(carried_)),
        leading_axes_(first_.size()) {}

  OnnxValues build() {
    for (;;) {
      const Values inputs = gather_inputs();
      Body body(inputs, varying_, node_.symbol_prefix());
      try {
        if (spell(body)) return add(inputs, std::move(body));
      } catch (const Error& error) {
        // A branch that the first turn skips may be impossible for its sizes.
        if (error.kind() != ErrorKind::kInvalidModel || !let_all_sizes_vary()) throw;
      }
    }
  }

 private:
  Values gather_inputs() const {
    Values inputs{sketch_.most_turns, sketch_.condition};
    for (const auto [value, axis] : std::views::zip(first_, leading_axes_))
      inputs.push_back(swap_axes(node_, value, 0, axis));
    append_variables(inputs, inputs.size(), invariants_);
    return inputs;
  }

  bool let_all_sizes_vary() {
    const size_t known = varying_.size();
    for (size_t i = 0; i < first_.size(); ++i) {
      for (size_t axis = 0; axis < first_[i]->rank(); ++axis) varying_.emplace(Loop::kFirstCarried + i, axis);
    }
    return varying_.size() > known;
  }

  // Gives false if it has learnt something that the body must be spelled again for.
  bool spell(Body& body) {
    NodeView inner = node_.within(body.graph);
    const Values inputs = body.graph.inputs();
    Values before;
    for (const auto [value, axis] :
         std::views::zip(inputs | std::views::drop(+Loop::kFirstCarried), leading_axes_))
      before.push_back(swap_axes(inner, value, 0, axis));
    Turn turn{inner, inputs[Loop::kTurns], inputs[Loop::kCondition], with_tensors(carried_, before),
              body.invariants(invariants_, Loop::kFirstCarried + first_.size())};
    const OnnxValues given = sketch_.spell(turn);
    if (given.size() <= carried_.size())
      fail(ErrorKind::kInvalidModel, "its body has too few outputs for {} carried values", carried_.size());
    const auto first_stacked = given.begin() + 1 + std::ssize(carried_);

    bool is_settled = true;
    const Values after = tensors_in(conformed(inner, {given.begin() + 1, first_stacked}, is_settled));
    Values outputs{inner.reshape(as_tensor(given.front(), "its body's condition"), {})};
    if (outputs.front()->element() != ElementType::kBool)
      fail(ErrorKind::kInvalidModel, "its body's condition is {}, not bool", outputs.front()->element());
    appended_.clear();
    for (size_t i = 0; i < first_.size(); ++i)
      outputs.push_back(carry(inner, i, before[i], after[i], is_settled));
    std::ranges::copy(as_tensors({first_stacked, given.end()}, "a scan output"), std::back_inserter(outputs));
    if (is_settled) body.finish(outputs);
    return is_settled;
  }

  // The body's carried outputs in the form of its inputs.
  OnnxValues conformed(NodeView& inner, OnnxValues values, bool& is_settled) {
    for (auto [value, form] : std::views::zip(values, carried_)) {
      if (std::holds_alternative<Optional>(form)) value = as_optional(inner, value);
      if (value.index() != form.index())
        fail(ErrorKind::kInvalidModel, "a value that it carries is {} and {}", kind_of(form), kind_of(value));
      value = packed(inner, {value}).front();
      CommonShape* items = items_in(form);
      if (!items) continue;
      const CommonShape joined = items->joined(*items_in(value));
      is_settled &= std::exchange(*items, joined) == joined;
    }
    return values;
  }

  // Gives the body's output for one carried tensor.
  Value* carry(NodeView& inner, size_t i, const Value* before, Value* after, bool& is_settled) {
    const auto complaint = [&] {
      return fmt::format("a value that it carries is {} and {}", before->type(), after->type());
    };
    if (before->element() != after->element())
      fail(ErrorKind::kInvalidModel, "{}, but must keep to one type", complaint());
    if (before->rank() != after->rank()) throw FormChange{complaint()};
    int64_t& leading = leading_axes_[i];
    const Growth growth = growth_of(after, before);
    const bool grows = growth.base == before && growth.axis;
    for (int64_t axis = 0; grows && axis < std::ssize(before->shape()); ++axis) {
      if (axis != growth.axis && first_[i]->shape()[axis] == 0 && growth.pieces.front()->shape()[axis] != 0)
        throw FormChange{complaint()};
    }
    if (grows && leading == 0 && growth.axis != 0) {
      leading = *growth.axis;
      std::erase_if(varying_, [&](const auto& entry) { return entry.first == Loop::kFirstCarried + i; });
      is_settled = false;
    }
    for (int64_t axis = 0; axis < std::ssize(before->shape()); ++axis) {
      if (before->shape()[axis] == after->shape()[axis]) continue;
      const int64_t stored = axis == leading ? 0 : axis == 0 ? leading : axis;
      is_settled &= !varying_.emplace(Loop::kFirstCarried + i, stored).second;
    }
    // One that stays as it is gains nothing, and so is not copied either.
    const bool stays = after == before && !ir::fixed(before->shape()) && !ir::is_sub_byte(before->element());
    if (stays || (grows && growth.axis == leading)) {
      appended_.push_back(static_cast<int64_t>(i));
      after = growth.gain(inner, leading);
    }
    return swap_axes(inner, after, 0, leading);
  }

  // Known if the loop cannot stop early.
  std::optional<Size> number_of_turns(const ir::Graph& body) const {
    const Value* goes_on = body.outputs().front();
    while (goes_on->producer_as<ir::Reshape>()) goes_on = goes_on->producer()->input(0);
    const std::optional<ir::Shape> most = ir::known_sizes(*sketch_.most_turns);
    const bool takes_all = sketch_.condition->scalar() == 1 &&
                           (goes_on == body.inputs()[Loop::kCondition] || goes_on->scalar() == 1);
    if (takes_all && most == ir::Shape{INT64_MAX}) fail(ErrorKind::kInvalidModel, "it never ends");
    return takes_all && most ? std::optional(max(most->front(), 0)) : std::nullopt;
  }

  OnnxValues add(const Values& inputs, Body body) {
    Loop op{.carried = std::ssize(first_), .appended = appended_};
    std::optional<Size> turns = number_of_turns(body.graph);
    for (size_t i = 0; i + 1 < body.graph.outputs().size(); ++i) {
      const bool is_carried = i < first_.size();
      const Value* inner =
          is_carried ? body.graph.inputs()[Loop::kFirstCarried + i] : body.graph.outputs()[1 + i];
      ir::Type& result = op.results.emplace_back(inner->element());
      if (!is_carried && !turns) turns = node_.new_symbol();
      if (!is_carried) result.shape.push_back(*turns);
      for (const Size& size : inner->shape()) {
        const std::optional<Size> known = body.outside(size);
        result.shape.push_back(known ? *known : node_.new_symbol());
      }
    }
    std::vector<ir::Graph> graphs;
    graphs.push_back(std::move(body.graph));
    Values results = node_.add_control(op, inputs, std::move(graphs));
    for (auto [result, axis] : std::views::zip(results, leading_axes_))
      result = swap_axes(node_, result, 0, axis);
    OnnxValues values = with_tensors(carried_, results);
    values.insert(values.end(), results.begin() + op.carried, results.end());
    return values;
  }

  NodeView& node_;
  const LoopSketch& sketch_;
  OnnxValues carried_;  // Its sequences learn what their items have in common in all turns.
  OnnxValues invariants_;
  Values first_;  // The tensors that are carried into the first turn.
  // For each, the axis that changes places with the first while it is carried, since only that one can grow
  // in place.
  ir::Axes leading_axes_;
  Body::Varying varying_;
  ir::Axes appended_;
};

// With the first turn before the loop. PyTorch's programs start a loop from an empty vector, which any tensor
// may be joined to.
OnnxValues add_peeled_loop(NodeView& node, const LoopSketch& sketch) {
  using enum ir::Function;
  Value* starts =
      node.apply(kAnd, {sketch.condition, node.apply(kLess, {node.sizes({}, {0}), sketch.most_turns})});
  if (!node.guard_rank(1, node.size_in(starts, "condition"), true, "the loop takes a turn"))
    return sketch.carried;

  Turn first{node, node.sizes({}, {0}), truth(node), sketch.carried, sketch.invariants};
  const OnnxValues given = sketch.spell(first);
  if (given.size() != 1 + sketch.carried.size())
    fail(ErrorKind::kUnsupported, "a loop with scan outputs cannot change a carried value's number of axes");
  const auto later_turn = [&](Turn& turn) {
    turn.number = with(turn.node, kAdd, turn.number, 1);
    return sketch.spell(turn);
  };
  const LoopSketch rest{with(node, kSub, sketch.most_turns, 1),
                        node.reshape(as_tensor(given.front(), "its body's condition"), {}),
                        {given.begin() + 1, given.end()},
                        sketch.invariants,
                        later_turn};
  return LoopBuilder(node, rest).build();
}

}  // namespace

OnnxValues add_loop(NodeView& node, const LoopSketch& sketch) {
  try {
    return LoopBuilder(node, sketch).build();
  } catch (const FormChange& change) {
    try {
      return add_peeled_loop(node, sketch);
    } catch (const FormChange&) {
      fail(ErrorKind::kUnsupported, "{}, but may change its number of axes only in the first turn",
           change.complaint);
    }
  }
}

}  // namespace tilefuse::frontend
