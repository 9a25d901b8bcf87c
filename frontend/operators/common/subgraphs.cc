#include "frontend/operators/common/subgraphs.h"

#include <cmath>

#include "frontend/operators/common/runtime_axes.h"
#include "frontend/operators/registry.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {

using ir::Value;

ir::Values spell_all(NodeView& node, std::string_view type, const ir::Values& inputs,
                     OnnxAttributes attributes, size_t output_count) {
  constexpr int64_t kOpset = 21;
  NodeView part = node.delegate(kOpset, inputs, std::move(attributes), output_count);
  ir::Values outputs = (*find_operator(type))(part).tensors();
  part.refuse_leftovers();
  return outputs;
}

Value* spell(NodeView& node, std::string_view type, const ir::Values& inputs, OnnxAttributes attributes) {
  return spell_all(node, type, inputs, std::move(attributes), 1).front();
}

Value* with(NodeView& node, ir::Function function, Value* x, double constant) {
  return node.apply(function, {x, node.scalar(constant, x)});
}

Value* with_size(NodeView& node, ir::Function function, Value* x, const ir::Size& size) {
  return node.apply(function, {x, node.sizes({}, {size})});
}

Value* positions(NodeView& node, const ir::Size& count, size_t trailing_axes) {
  ir::Shape shape{count};
  shape.resize(1 + trailing_axes, 1);
  return node.reshape(node.add(ir::Iota{count}, {}), shape);
}

Value* unsqueeze(NodeView& node, Value* x, size_t axis) {
  ir::Shape shape = x->shape();
  shape.insert(shape.begin() + static_cast<ptrdiff_t>(axis), 1);
  return node.reshape(x, shape);
}

Value* swap_axes(NodeView& node, Value* x, size_t one, size_t other) {
  if (one == other) return x;
  ir::Axes order = ir::all_axes(x->rank());
  std::swap(order[one], order[other]);
  return node.add(ir::Transpose{order}, {x});
}

ir::Shape around_axis(NodeView& node, const ir::Shape& shape, const ir::Size& axis) {
  const ir::Shape flags = axis_flags(node, {axis}, shape.size());
  ir::Shape parts(3);
  for (size_t i = 0; i < shape.size(); ++i) {
    parts[0] = parts[0] + flags[i] * ir::product(std::span(shape).first(i));
    parts[1] = parts[1] + flags[i] * shape[i];
    parts[2] = parts[2] + flags[i] * ir::product(std::span(shape).subspan(i + 1));
  }
  return parts;
}

Value* safe_scale(NodeView& node, Value* x, const ir::Axes& axes) {
  using enum ir::Function;
  Value* largest = node.apply(kAbs, {x});
  if (!axes.empty()) largest = node.add(ir::Reduce{ir::Reduction::kMax, axes}, {largest});
  Value* is_usable = node.apply(
      kAnd, {node.apply(kLess, {node.scalar(0, x), largest}), with(node, kLess, largest, INFINITY)});
  return node.apply(kSelect, {is_usable, largest, node.scalar(1, x)});
}

Value* checked_lengths(NodeView& node, Value* lengths, const ir::Size& most) {
  using enum ir::Function;
  lengths = require_integers(node, lengths, "lengths");
  // Gather does the check, but would count a negative length from the end.
  Value* index = node.apply(kSelect, {with(node, kLess, lengths, 0), node.sizes({}, {-most - 2}), lengths});
  return node.add(ir::Gather{0}, {positions(node, most + 1), index});
}

void require_floats(const Value* value, std::string_view role) {
  if (!is_float(value->element()))
    fail(ErrorKind::kInvalidModel, "its {} must be floats, not {}", role, value->element());
}

Value* require_integers(NodeView& node, Value* value, std::string_view role) {
  if (!is_integer(value->element()))
    fail(ErrorKind::kInvalidModel, "its {} must be integers, not {}", role, value->element());
  return node.cast(value, ElementType::kInt64);
}

}  // namespace tilefuse::frontend
