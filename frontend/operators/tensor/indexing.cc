// Operators that select parts of tensors, or join them.
#include "ir/ops/indexing.h"

#include <algorithm>
#include <ranges>

#include "frontend/operators/common/runtime_axes.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/graph/folding.h"
#include "ir/ops/generators.h"
#include "ir/ops/views.h"
#include "ir/sizes/simplify.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;

// Exporters write "to the end" as the largest or the smallest integer, which no axis reaches.
bool is_beyond(const Size& bound, int64_t sign) {
  return bound.constant() && (sign > 0 ? bound.constant_term() >= ir::kMaxTensorBytes
                                       : bound.constant_term() <= -ir::kMaxTensorBytes);
}

// The position that a bound names: from the end if it is negative, and not yet clamped to the axis.
Size position_of(const Size& bound, const Size& length) {
  if (is_beyond(bound, 1)) return length;
  return is_beyond(bound, -1) ? -1 : bound + simplified_is_less(bound, 0) * length;
}

Value* slice_axis(NodeView& node, Value* input, int64_t axis, const Size& start, const Size& end,
                  int64_t step, bool is_measured) {
  if (step == 0) fail(ErrorKind::kInvalidModel, "a step is 0");
  step = std::clamp(step, -ir::kMaxTensorBytes, ir::kMaxTensorBytes);
  const Size length = input->shape()[axis];
  const Size from = position_of(start, length);
  const Size to = position_of(end, length);

  Size first = simplified_max(from, 0);
  Size distance;
  if (step > 0) {
    const Size stop = simplified_min(to, length);
    distance = first == from ? stop - from : simplified_min(stop - from, stop);
  } else {
    first = simplified_min(first, length - 1);
    distance = first - simplified_max(to, -1);
  }
  Size count = simplified_max(-floor_div(-distance, std::abs(step)), 0);
  if (is_measured) count = node.named({count}).front();
  return node.add(ir::Slice{axis, first, count, ir::always_at_most(count, 1) ? 1 : step}, {input});
}

// A view needs a constant step, so any other is a gather.
Value* gather_slice(NodeView& node, Value* input, int64_t axis, const Size& start, const Size& end,
                    const Size& step) {
  node.require_equal(is_equal(step, 0), 0, "a step is 0");
  const Size length = input->shape()[axis];
  const Size is_backward = is_less(step, 0);
  const ir::Shape bounds =
      node.named({min(max(position_of(start, length), 0), length - is_backward),
                  min(max(position_of(end, length), -is_backward), length - is_backward)});
  const Size count = node.named({max(-floor_div(bounds[0] - bounds[1], step), 0)}).front();
  Value* offsets = node.apply(ir::Function::kMul, {node.add(ir::Iota{count}, {}), node.sizes({}, {step})});
  return node.add(ir::Gather{axis},
                  {input, node.apply(ir::Function::kAdd, {offsets, node.sizes({}, {bounds[0]})})});
}

Results slice(NodeView& node) {
  Value* result = node.input(0);
  auto starts = node.list("starts", 10, 1);
  auto ends = node.list("ends", 10, 2);
  if (!starts || !ends) fail(ErrorKind::kInvalidModel, "it needs both starts and ends");
  const auto leading = [](size_t count) { return std::ranges::to<ir::Shape>(ir::all_axes(count)); };
  ir::Shape listed = node.list("axes", 10, 3).value_or(leading(starts->size()));
  ir::Shape steps = node.list("steps", 10, 4).value_or(ir::Shape(starts->size(), 1));
  if (ends->size() != starts->size() || listed.size() != starts->size() || steps.size() != starts->size()) {
    fail(ErrorKind::kInvalidModel, "its starts, ends, axes and steps differ in length");
  }
  if (const size_t rank = result->rank(); !are_constant(listed)) {
    const auto spread = [&](ir::Shape& values, const ir::Shape& others) {
      for (Size& value : values) value = min(max(value, -ir::kMaxTensorBytes), ir::kMaxTensorBytes);
      values = by_axis(node, listed, values, others);
    };
    spread(*starts, ir::Shape(rank, 0));
    spread(*ends, result->shape());
    const bool has_steps = std::ranges::count(steps, Size(1)) < std::ssize(steps);
    has_steps ? spread(steps, ir::Shape(rank, 1)) : steps.assign(rank, 1);
    listed = leading(rank);
  }
  const ir::Axes axes = resolve_axes(listed, result->rank());
  const bool is_measured =
      node.opset() >= 10 && !(ir::known_sizes(*node.input(1)) && ir::known_sizes(*node.input(2)));
  for (size_t i = 0; i < axes.size(); ++i) {
    result = steps[i].constant() ? slice_axis(node, result, axes[i], (*starts)[i], (*ends)[i],
                                              steps[i].constant_term(), is_measured)
                                 : gather_slice(node, result, axes[i], (*starts)[i], (*ends)[i], steps[i]);
  }
  return result;
}

Results split(NodeView& node) {
  Value* input = node.input(0);
  const int64_t axis = resolve_axis(node.integer("axis", 0), input->rank());
  const Size length = input->shape()[axis];
  const auto parts = static_cast<int64_t>(node.output_count());
  std::vector<Size> lengths = node.list("split", 13, 1).value_or(std::vector<Size>());
  if (lengths.empty()) {
    // From opset 18 the last part may be the shorter.
    const Size each = floor_div(length + parts - 1, parts);
    lengths.assign(parts, each);
    if (node.opset() >= 18) lengths.back() = length - each * (parts - 1);
  }
  if (std::ssize(lengths) != parts || node.integer("num_outputs", parts) != parts) {
    fail(ErrorKind::kInvalidModel, "it has {} outputs, but asks for another number of parts", parts);
  }
  ir::Values outputs;
  Size start = 0;
  for (const Size& part : lengths) {
    outputs.push_back(node.add(ir::Slice{axis, start, part}, {input}));
    start = start + part;
  }
  node.require_equal(start, length, "the parts do not add up to the axis");
  return outputs;
}

template <class Op>
OperatorImporter along_axis() {
  return [](NodeView& node) {
    return node.add(Op{resolve_axis(node.integer("axis", 0), node.input(0)->rank())}, node.inputs());
  };
}

Results concat(NodeView& node) {
  const int64_t axis = node.opset() < 4 ? node.integer("axis", 1) : node.attribute<int64_t>("axis");
  const ir::Values all = node.inputs();
  const auto is_empty = [](const Value* input) { return std::ranges::contains(input->shape(), Size(0)); };
  const auto full = std::ranges::find_if_not(all, is_empty);
  if (full == all.end()) return node.add(ir::Concat{resolve_axis(axis, all.front()->rank())}, all);

  // As in PyTorch and ONNX Runtime, an empty input may have any shape, and is left out. But its length counts
  // in a run in which the others are empty along the same axis.
  const int64_t along = resolve_axis(axis, (*full)->rank());
  ir::Values inputs;
  for (Value* input : all) {
    if (!is_empty(input)) {
      inputs.push_back(input);
    } else if (input->rank() == (*full)->rank()) {
      const size_t empty_axis = std::ranges::find(input->shape(), Size(0)) - input->shape().begin();
      ir::Shape shape = (*full)->shape();
      shape[along] = input->shape()[along] * (Size(1) - min(shape[empty_axis], Size(1)));
      if (shape[along] != 0) inputs.push_back(node.add(ir::Broadcast{shape}, {node.scalar(0, input)}));
    }
  }
  return node.add(ir::Concat{along}, inputs);
}

Results scatter_nd(NodeView& node) {
  using enum ir::Function;
  const bool is_bool = node.input(0)->element() == ElementType::kBool;
  const auto combine = choice<ir::Function>(node, "reduction", "none",
                                            {{"none", kCast},
                                             {"add", is_bool ? kOr : kAdd},
                                             {"mul", is_bool ? kAnd : kMul},
                                             {"max", is_bool ? kOr : kMax},
                                             {"min", is_bool ? kAnd : kMin}});
  return node.add(ir::ScatterNd{combine}, node.inputs());
}

Results triangle(NodeView& node) {
  Value* input = node.input(0);
  const Size rows = input->shape()[resolve_axis(-2, input->rank())];
  Value* row = node.reshape(node.add(ir::Iota{rows}, {}), {rows, 1});
  Value* diagonal = node.apply(ir::Function::kSub, {node.add(ir::Iota{input->shape().back()}, {}), row});
  Value* given = node.optional_input(1);
  Value* edge = given ? node.reshape(given, {}) : node.scalar(0, row);
  const ir::Values ordered =
      node.flag("upper", true) ? ir::Values{edge, diagonal} : ir::Values{diagonal, edge};
  return node.apply(ir::Function::kSelect,
                    {node.apply(ir::Function::kLessOrEqual, ordered), input, node.scalar(0, input)});
}

}  // namespace

OperatorTable indexing_operators() {
  return {
      {"Concat", concat},
      {"Gather", along_axis<ir::Gather>()},
      {"GatherElements", along_axis<ir::GatherElements>()},
      {"GatherND",
       [](NodeView& node) { return node.add(ir::GatherNd{node.integer("batch_dims", 0)}, node.inputs()); }},
      {"ScatterND", scatter_nd},
      {"Slice", slice},
      {"Split", split},
      {"Trilu", triangle},
  };
}

}  // namespace tilefuse::frontend
