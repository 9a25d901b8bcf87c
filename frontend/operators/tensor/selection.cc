// Operators that choose elements by their values.
#include "ir/ops/selection.h"

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;
using enum ir::Function;

Value* top_positions(NodeView& node, Value* x, int64_t axis, const ir::TopPositions& op) {
  const size_t last = x->rank() - 1;
  return swap_axes(node, node.add(op, {swap_axes(node, x, axis, last)}), axis, last);
}

Value* flatten(NodeView& node, Value* x) { return node.reshape(x, {x->type().count()}); }

Value* take(NodeView& node, Value* x, Value* indices, int64_t axis = 0) {
  return node.add(ir::Gather{axis}, {x, indices});
}

Value* true_positions(NodeView& node, Value* flags) {
  Value* count = node.add(ir::Reduce{ir::Reduction::kSum, {0}}, {node.cast(flags, ElementType::kInt64)});
  return node.add(ir::TruePositions{node.extents_in(count, "count").front()}, {flags});
}

// From row-major positions in `shape`, the indices as [rank, count].
Value* coordinates(NodeView& node, Value* places, const Shape& shape) {
  Shape strides;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    strides.push_back(ir::product(std::span(shape).subspan(axis + 1)));
  const Shape column{std::ssize(shape), 1};
  return node.apply(kMod,
                    {node.apply(kDiv, {places, node.sizes(column, strides)}), node.sizes(column, shape)});
}

Results extreme_position(NodeView& node, bool largest) {
  Value* x = node.input(0);
  const int64_t axis = resolve_axis(node.integer("axis", 0), x->rank());
  const Size length = x->shape()[axis];
  const bool takes_last = node.flag("select_last_index");
  // NaN is the minimum as well as the maximum.
  const bool negates = !largest && is_float(x->element());
  if (negates) x = node.apply(kNeg, {x});
  if (takes_last) x = node.add(ir::Slice{axis, length - 1, length, -1}, {x});
  Value* found = top_positions(node, x, axis, {1, largest || negates});
  if (takes_last) found = node.apply(kSub, {node.sizes({}, {length - 1}), found});
  Shape shape = found->shape();
  if (!node.flag("keepdims", true)) shape.erase(shape.begin() + axis);
  return node.reshape(found, shape);
}

// It works along one axis from opset 13, and before that along all from that one on.
Results hardmax(NodeView& node) {
  Value* input = node.input(0);
  const int64_t axis = resolve_axis(node.integer("axis", node.opset() >= 13 ? -1 : 1), input->rank());
  const std::span sizes(input->shape());
  const size_t end = node.opset() >= 13 ? axis + 1 : input->rank();
  const Size length = ir::product(sizes.first(end).subspan(axis));
  Value* rows =
      node.reshape(input, {ir::product(sizes.first(axis)), length, ir::product(sizes.subspan(end))});
  Value* is_best =
      node.apply(kEqual, {top_positions(node, rows, 1, {min(length, 1)}), positions(node, length, 1)});
  return node.reshape(node.cast(is_best, input->element()), input->shape());
}

Results top_k(NodeView& node) {
  Value* x = node.input(0);
  const int64_t axis = resolve_axis(node.integer("axis", -1), x->rank());
  const Size count = node.opset() < 10 ? node.attribute<int64_t>("k") : node.size_in(node.input(1), "K");
  node.require_at_most(0, count, "its K is negative");
  node.flag("sorted");  // Where any order will do, so does the sorted one.
  Value* indices = top_positions(node, x, axis, {max(count, 0), node.flag("largest", true)});
  return ir::Values{node.add(ir::GatherElements{axis}, {x, indices}), indices};
}

Results nonzero(NodeView& node) {
  Value* x = node.input(0);
  return coordinates(node, true_positions(node, flatten(node, node.cast(x, ElementType::kBool))), x->shape());
}

Results compress(NodeView& node) {
  Value* x = node.input(0);
  require_rank(node.input(1), "condition", 1);
  Value* kept = true_positions(node, node.input(1));
  const std::optional<int64_t> axis = node.optional_attribute<int64_t>("axis");
  return axis ? take(node, x, kept, resolve_axis(*axis, x->rank())) : take(node, flatten(node, x), kept);
}

// The vector that undoes a permutation.
Value* inverse(NodeView& node, Value* permutation) {
  return node.add(ir::ScatterNd{},
                  {permutation, unsqueeze(node, permutation, 1), positions(node, permutation->shape()[0])});
}

// Sorting brings equal slices together, in groups whose first member is the first in the input too.
Results unique(NodeView& node) {
  const std::optional<int64_t> given = node.optional_attribute<int64_t>("axis");
  Value* x = given ? node.input(0) : flatten(node, node.input(0));
  const int64_t axis = resolve_axis(given.value_or(0), x->rank());
  const std::span sizes(x->shape());
  const Size& count = sizes[axis];
  const Size before = ir::product(sizes.first(axis));
  const Size after = ir::product(sizes.subspan(axis + 1));
  Value* rows =
      node.reshape(swap_axes(node, node.reshape(x, {before, count, after}), 0, 1), {count, before * after});

  Value* order = node.add(ir::RowOrder{}, {rows});
  Value* place = positions(node, count);
  Value* previous = take(node, order, with(node, kSub, place, 1));
  Value* differs =
      node.apply(kNot, {node.apply(kEqual, {take(node, rows, order), take(node, rows, previous)})});
  Value* is_new = node.apply(kOr, {flatten(node, node.add(ir::Reduce{ir::Reduction::kMax, {1}}, {differs})),
                                   with(node, kEqual, place, 0)});

  Value* starts = true_positions(node, is_new);
  Value* bounds = node.add(ir::Concat{0}, {starts, node.sizes({1}, {count})});
  Value* counts = node.apply(kSub, {node.add(ir::Slice{0, 1, starts->shape()[0]}, {bounds}), starts});
  Value* firsts = take(node, order, starts);
  Value* groups =
      with(node, kSub, node.add(ir::CumulativeSum{0}, {node.cast(is_new, ElementType::kInt64)}), 1);
  groups = take(node, groups, inverse(node, order));
  if (!node.flag("sorted", true)) {
    Value* as_met = node.add(ir::RowOrder{}, {unsqueeze(node, firsts, 1)});
    counts = take(node, counts, as_met);
    firsts = take(node, firsts, as_met);
    groups = take(node, inverse(node, as_met), groups);
  }
  return ir::Values{take(node, x, firsts, axis), firsts, groups, counts};
}

Value* corners_of_centered(NodeView& node, Value* boxes) {
  node.require_equal(boxes->shape()[2], 4, "a box must be four numbers");
  Value* center = node.add(ir::Slice{2, 0, 2}, {boxes});
  Value* half = with(node, kMul, node.add(ir::Slice{2, 2, 2}, {boxes}), 0.5);
  return node.add(ir::Concat{2}, {node.apply(kSub, {center, half}), node.apply(kAdd, {center, half})});
}

Results non_max_suppression(NodeView& node) {
  Value* boxes = node.input(0);
  require_rank(boxes, "boxes", 3);
  const int64_t format = node.integer("center_point_box", 0);
  if (format != 0 && format != 1) fail(ErrorKind::kInvalidModel, "its center_point_box is {}", format);
  Value* limit = node.nonempty_input(2);
  Value* overlap = node.nonempty_input(3);
  Value* least = node.nonempty_input(4);
  // Exporters write "no limit" as the largest integer, which would overflow in a formula.
  const Size most = limit ? node.size_in(with(node, kMin, limit, 0x1p40), "limit") : 0;
  const Size count = max(min(most, boxes->shape()[1]), 0);

  ir::Values inputs{format == 1 ? corners_of_centered(node, boxes) : boxes, node.input(1),
                    overlap ? node.reshape(overlap, {}) : node.scalar(0, boxes)};
  if (least) inputs.push_back(node.reshape(least, {}));
  Value* kept = node.add(ir::SuppressBoxes{count}, inputs);
  Value* listed = flatten(node, kept);
  Value* places = true_positions(node, node.apply(kLessOrEqual, {node.scalar(0, listed), listed}));
  Value* batch_and_class = node.add(ir::Slice{0, 0, 2}, {coordinates(node, places, kept->shape())});
  return node.add(ir::Concat{1},
                  {swap_axes(node, batch_and_class, 0, 1), unsqueeze(node, take(node, listed, places), 1)});
}

}  // namespace

OperatorTable selection_operators() {
  return {
      {"ArgMax", [](NodeView& node) { return extreme_position(node, true); }},
      {"ArgMin", [](NodeView& node) { return extreme_position(node, false); }},
      {"Compress", compress},
      {"Hardmax", hardmax},
      {"NonMaxSuppression", non_max_suppression},
      {"NonZero", nonzero},
      {"TopK", top_k},
      {"Unique", unique},
  };
}

}  // namespace tilefuse::frontend
