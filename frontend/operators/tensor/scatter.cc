// Operators that put values in places which indices name.
#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;
using enum ir::Function;

// ScatterNd's indices for each place in `shape`: that place itself, but with `along` at `axis`.
Value* index_tuples(NodeView& node, Shape shape, size_t axis, Value* along) {
  const size_t rank = shape.size();
  shape.emplace_back(1);
  ir::Values parts;
  for (size_t i = 0; i < rank; ++i) {
    Value* part = i == axis ? unsqueeze(node, along, along->rank()) : positions(node, shape[i], rank - i);
    parts.push_back(node.add(ir::Broadcast{shape}, {part}));
  }
  return node.add(ir::Concat{static_cast<int64_t>(rank)}, parts);
}

// The same less the last axes, where those are whole and the indices only repeat along them. They then name
// slices.
Value* fewest_index_tuples(NodeView& node, const Shape& data, size_t axis, Value* indices) {
  Shape shape = indices->shape();
  if (!indices->producer_as<ir::Broadcast>()) return index_tuples(node, shape, axis, indices);
  Value* source = indices->producer()->input(0);
  Shape own = source->shape();
  own.insert(own.begin(), shape.size() - own.size(), 1);
  while (shape.size() > axis + 1 && own.back() == 1 && shape.back() == data[shape.size() - 1]) {
    shape.pop_back();
    own.pop_back();
  }
  return index_tuples(node, shape, axis, node.reshape(source, own));
}

Results scatter_elements(NodeView& node) {
  Value* data = node.input(0);
  Value* indices = require_integers(node, node.input(1), "indices");
  const int64_t axis = resolve_axis(node.integer("axis", 0), data->rank());
  node.check(ir::GatherElements{axis}, {data, indices});
  return spell(node, "ScatterND",
               {data, fewest_index_tuples(node, data->shape(), axis, indices), node.input(2)},
               {{"reduction", node.optional_attribute<std::string>("reduction").value_or("none")}});
}

Results tensor_scatter(NodeView& node) {
  Value* cache = node.input(0);
  Value* update = node.input(1);
  const int64_t axis = resolve_axis(node.integer("axis", -2), cache->rank());
  if (axis == 0) fail(ErrorKind::kInvalidModel, "its axis may not be that of the batch");
  require_rank(update, "update", cache->rank());
  Shape shape = cache->shape();
  const Size capacity = std::exchange(shape[axis], update->shape()[axis]);
  require_shape(node, update, "update", shape);
  node.require_at_most(shape[axis], capacity, "its update is longer than the cache");
  shape.resize(axis + 1);

  const bool is_circular = choice<bool>(node, "mode", "linear", {{"linear", false}, {"circular", true}});
  Value* places = positions(node, shape.back());
  if (Value* starts = node.optional_input(2)) {
    require_shape(node, starts, "vector of write indices", {shape[0]});
    starts = is_circular ? require_integers(node, starts, "write indices")
                         : checked_lengths(node, starts, capacity);
    Shape by_batch{shape[0]};
    by_batch.resize(shape.size(), 1);
    places = node.apply(kAdd, {places, node.reshape(starts, by_batch)});
  }
  if (is_circular) places = with_size(node, kMod, places, capacity);
  return node.add(ir::ScatterNd{}, {cache, index_tuples(node, shape, axis, places), update});
}

Results one_hot(NodeView& node) {
  Value* indices = node.cast(node.input(0), ElementType::kInt64);
  const Size depth =
      node.extents_in(node.reshape(node.cast(node.input(1), ElementType::kInt64), {}), "depth").front();
  Value* values = node.input(2);
  require_shape(node, values, "pair of values", {2});
  const int64_t axis = resolve_axis(node.integer("axis", -1), indices->rank() + 1);
  if (node.opset() >= 11)
    indices =
        node.apply(kSelect, {with(node, kLess, indices, 0), with_size(node, kAdd, indices, depth), indices});
  Value* is_hot =
      node.apply(kEqual, {unsqueeze(node, indices, axis), positions(node, depth, indices->rank() - axis)});
  const auto value = [&](int64_t which) { return node.add(ir::Slice{0, which, 1}, {values}); };
  return node.apply(kSelect, {is_hot, value(1), value(0)});
}

Results eye_like(NodeView& node) {
  const Value* like = node.input(0);
  require_rank(like, "input", 2);
  Value* diagonal =
      node.apply(kSub, {positions(node, like->shape()[1]), positions(node, like->shape()[0], 1)});
  return node.cast(with_size(node, kEqual, diagonal, node.integer("k", 0)),
                   type_attribute(node, "dtype").value_or(like->element()));
}

// With time and batch as one axis, it is a gather of whole slices.
Results reverse_sequence(NodeView& node) {
  Value* input = node.input(0);
  const int64_t time_axis = node.integer("time_axis", 0);
  const int64_t batch_axis = node.integer("batch_axis", 1);
  if (input->rank() < 2 || (time_axis != 0 && time_axis != 1) || batch_axis != 1 - time_axis)
    fail(ErrorKind::kInvalidModel, "time and batch must be the first two axes of {}", input->type());
  const Shape& shape = input->shape();
  require_shape(node, node.input(1), "vector of lengths", {shape[batch_axis]});
  Value* lengths = unsqueeze(node, checked_lengths(node, node.input(1), shape[time_axis]), time_axis);

  std::array source{positions(node, shape[0], 1), positions(node, shape[1])};
  Value* time = source[time_axis];
  Value* mirrored = node.apply(kSub, {with(node, kSub, lengths, 1), time});
  source[time_axis] = node.apply(kSelect, {node.apply(kLess, {time, lengths}), mirrored, time});
  Value* slices = node.reshape(input, {shape[0] * shape[1], ir::product(std::span(shape).subspan(2))});
  Value* which = node.apply(kAdd, {with_size(node, kMul, source[0], shape[1]), source[1]});
  return node.reshape(node.add(ir::Gather{0}, {slices, which}), shape);
}

}  // namespace

OperatorTable placement_operators() {
  return {
      {"EyeLike", eye_like},
      {"OneHot", one_hot},
      {"ReverseSequence", reverse_sequence},
      {"Scatter", scatter_elements},
      {"ScatterElements", scatter_elements},
      {"TensorScatter", tensor_scatter},
  };
}

}  // namespace tilefuse::frontend
