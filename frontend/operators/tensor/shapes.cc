// Operators that make tensors, measure them, or change their shape.
#include <algorithm>
#include <cmath>

#include "frontend/operators/common/runtime_axes.h"
#include "frontend/operators/registry.h"
#include "ir/graph/folding.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/generators.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;

Results constant(NodeView& node) {
  if (node.has_attribute<StringTensor>("value")) return node.text(node.attribute<StringTensor>("value"));
  if (const auto text = node.optional_attribute<std::string>("value_string")) return node.text({{}, {*text}});
  if (const auto texts = node.optional_attribute<std::vector<std::string>>("value_strings"))
    return node.text({{std::ssize(*texts)}, *texts});
  if (const auto tensor = node.optional_attribute<StoredTensor>("value")) return node.constant((*tensor)());
  if (const auto number = node.optional_attribute<int64_t>("value_int")) return node.sizes({}, {*number});
  if (const auto numbers = node.optional_attribute<std::vector<int64_t>>("value_ints")) {
    return node.constant(ir::Tensor::of_integers(*numbers));
  }
  if (const auto number = node.optional_attribute<float>("value_float")) {
    return node.constant(ir::Tensor::scalar(ElementType::kFloat32, ir::Scalar::real(*number)));
  }
  if (const auto numbers = node.optional_attribute<std::vector<float>>("value_floats")) {
    const ir::Tensor borrowed{
        ir::TensorView::dense(ElementType::kFloat32, {std::ssize(*numbers)}, numbers->data())};
    return node.constant(borrowed.cast(borrowed.type));
  }
  node.refuse_leftovers();
  fail(ErrorKind::kInvalidModel, "it has no value");
}

Results constant_of_shape(NodeView& node) {
  const auto given = node.optional_attribute<StoredTensor>("value");
  Value* element = node.constant(given ? (*given)() : ir::Tensor::scalar(ElementType::kFloat32, {}));
  return node.add(ir::Broadcast{node.extents_in(node.input(0), "shape")}, {node.reshape(element, {})});
}

// A bound of Range as a size, if it is known to be one. Exporters cast lengths to float for float ranges.
std::optional<Size> whole_number(const Value* value) {
  const auto* cast = value->producer_as<ir::Elementwise>();
  if (cast && cast->function == ir::Function::kCast && value->element() == ElementType::kFloat32)
    value = value->producer()->input(0);
  const std::optional<double> number = is_float(value->element()) ? value->scalar() : std::nullopt;
  if (number && *number == std::floor(*number) && std::abs(*number) < 0x1p53)
    return static_cast<int64_t>(*number);
  const std::optional<Shape> known = ir::known_sizes(*value);
  return known && known->size() == 1 ? std::optional(known->front()) : std::nullopt;
}

Size range_length(NodeView& node, Value* start, Value* limit, Value* delta) {
  if (delta->scalar() == 0) fail(ErrorKind::kInvalidModel, "its delta is 0");
  const std::optional<Size> first = whole_number(start);
  const std::optional<Size> last = whole_number(limit);
  const std::optional<Size> step = whole_number(delta);
  if (first && last && step && step->constant()) return max(-floor_div(*first - *last, *step), 0);

  // Floats divide in their own precision, as ONNX's function does: in double, 0.3f / 0.1f would make four
  // steps.
  using enum ir::Function;
  const auto real = [&](Value* x) {
    return is_float(x->element()) ? x : node.cast(x, ElementType::kFloat64);
  };
  const auto wide = [&](Value* x) { return is_float(x->element()) ? x : node.cast(x, ElementType::kInt64); };
  Value* steps =
      node.apply(kDiv, {real(node.apply(kSub, {wide(node.reshape(limit, {})), wide(start)})), real(delta)});
  Value* is_sound = node.apply(kLess, {node.apply(kAbs, {steps}), node.scalar(0x1p62, steps)});
  Value* length = node.apply(kMax, {node.apply(kCeil, {steps}), node.scalar(0, steps)});
  length = node.cast(node.apply(kSelect, {is_sound, length, node.scalar(-1, steps)}), ElementType::kInt64);
  node.require_at_most(0, node.size_in(length, "length"), "its delta is 0, or its bounds are not finite");
  return node.extents_in(length, "length").front();
}

Results range(NodeView& node) {
  Value* start = node.reshape(node.input(0), {});
  Value* delta = node.reshape(node.input(2), {});
  const Size length = range_length(node, start, node.input(1), delta);
  node.integer("stash_type", 1);  // It may ask for float32, which in_float32 gives in any case.
  Value* steps =
      node.apply(ir::Function::kMul, {node.cast(node.add(ir::Iota{length}, {}), start->element()), delta});
  return node.apply(ir::Function::kAdd, {steps, start});
}

Results shape(NodeView& node) {
  const Shape& sizes = node.input(0)->shape();
  const int64_t rank = std::ssize(sizes);
  const auto clamped = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = clamped(node.integer("start", 0));
  const int64_t end = std::max(start, clamped(node.integer("end", rank)));
  return node.sizes({end - start}, {sizes.begin() + start, sizes.begin() + end});
}

// A size of 0 copies the input's axis at the same position. A formula that covered both cases would keep all
// later sizes from being simplified, so the graph is specialized on which it is.
Size size_or_copy(NodeView& node, const Size& wanted, const Size& copied) {
  if (wanted.constant()) return wanted == 0 ? copied : wanted;
  const bool vanishes_with_wanted = wanted == copied || floor_div(copied, wanted) * wanted == copied;
  if (vanishes_with_wanted || node.guard(min(copied, 1), wanted, true, "a size in the new shape is 0"))
    return wanted;
  node.require_at_most(-1, wanted, "a size in the new shape is below -1");
  return node.guard(0, wanted, true, "a size in the new shape is -1") ? copied : -1;
}

// For a shape in which only a run can tell where the 0s and the -1 are.
Shape resolve_during_run(NodeView& node, const Value* input, const Shape& target, bool zero_copies) {
  Shape given;
  Size inferred_count;
  for (const Size& size : target) {
    node.require_at_most(-1, size, "a size in the new shape is below -1");
    inferred_count = inferred_count + is_less(size, 0);
    const Size copied = zero_copies && given.size() < input->rank() ? input->shape()[given.size()] : 0;
    given.push_back(max(max(size, -size) + is_equal(size, 0) * copied, 0));
  }
  node.require_at_most(inferred_count, 1, "its shape has more than one -1");
  given = node.named(given);
  const Size rest = floor_div(input->type().count(), max(ir::product(given), 1));
  for (size_t axis = 0; axis < target.size(); ++axis)
    given[axis] = max(choose(is_less(target[axis], 0), rest, given[axis]), 0);
  return node.named(given);
}

Results reshape(NodeView& node) {
  Value* input = node.input(0);
  constexpr int64_t kShapeIsInput = 5;
  const std::optional<Shape> listed = node.list("shape", kShapeIsInput, 1);
  if (!listed) fail(ErrorKind::kInvalidModel, "it has no shape");
  Shape target = *listed;
  const bool zero_copies = !node.flag("allowzero");
  if (!are_constant(target) && !ir::known_sizes(*node.input(1)))
    return node.reshape(input, resolve_during_run(node, input, target, zero_copies));
  for (size_t axis = 0; zero_copies && axis < std::min(target.size(), input->rank()); ++axis)
    target[axis] = size_or_copy(node, target[axis], input->shape()[axis]);
  if (std::ranges::count(target, Size(-1)) > 1)
    fail(ErrorKind::kInvalidModel, "its shape has more than one -1");
  if (const auto inferred = std::ranges::find(target, Size(-1)); inferred != target.end()) {
    *inferred = 1;
    *inferred = floor_div(input->type().count(), ir::product(target));
  }
  return node.reshape(input, target);
}

Results flatten(NodeView& node) {
  Value* input = node.input(0);
  const int64_t given = node.integer("axis", 1);
  const int64_t axis = given == std::ssize(input->shape()) ? given : resolve_axis(given, input->rank());
  const std::span sizes(input->shape());
  return node.reshape(input, {ir::product(sizes.first(axis)), ir::product(sizes.subspan(axis))});
}

Results squeeze(NodeView& node) {
  Value* input = node.input(0);
  const Shape axes = node.list("axes", 13, 1).value_or(Shape());
  if (!axes.empty()) {
    const Shape flags = axis_flags(node, axes, input->rank());
    for (size_t axis = 0; axis < flags.size(); ++axis)
      node.require_equal(choose(flags[axis], input->shape()[axis], 1), 1, "a squeezed axis must have size 1");
    return node.reshape(input, without_flagged(node, input->shape(), flags, axes.size()));
  }
  Shape kept;
  for (const Size& size : input->shape()) {
    if (node.guard_rank(is_equal(size, 1), 0, true, "an axis that it would squeeze has the size 1"))
      kept.push_back(size);
  }
  return node.reshape(input, kept);
}

Results unsqueeze(NodeView& node) {
  Value* input = node.input(0);
  const std::optional<Shape> axes = node.list("axes", 13, 1);
  if (!axes) fail(ErrorKind::kInvalidModel, "it has no axes");
  ir::check_rank(input->rank() + axes->size());
  return node.reshape(
      input, with_flagged(node, input->shape(), axis_flags(node, *axes, input->rank() + axes->size())));
}

Results transpose(NodeView& node) {
  ir::Axes reversed = ir::all_axes(node.input(0)->rank());
  std::ranges::reverse(reversed);
  return node.add(ir::Transpose{node.optional_attribute<ir::Axes>("perm").value_or(reversed)},
                  {node.input(0)});
}

Results tile(NodeView& node) {
  Value* result = node.input(0);
  const std::vector<Size> repeats = node.extents_in(node.input(1), "repeats");
  if (repeats.size() != result->rank()) {
    fail(ErrorKind::kInvalidModel, "it has {} repeats for {}", repeats.size(), result->type());
  }
  for (int64_t axis = 0; axis < std::ssize(repeats); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape tiled = result->shape();
    tiled[axis] = tiled[axis] * repeats[axis];
    Shape split = result->shape();
    split.insert(split.begin() + axis, 1);
    result = node.reshape(result, split);
    split[axis] = repeats[axis];
    result = node.reshape(node.add(ir::Broadcast{split}, {result}), tiled);
  }
  return result;
}

}  // namespace

OperatorTable shape_operators() {
  return {
      {"Constant", constant},
      {"ConstantOfShape", constant_of_shape},
      {"Expand",
       [](NodeView& node) {
         return node.add(ir::Broadcast{node.extents_in(node.input(1), "shape")}, {node.input(0)});
       }},
      {"Flatten", flatten},
      {"Range", in_float32(range)},
      {"Reshape", reshape},
      {"Shape", shape},
      {"Size", [](NodeView& node) { return node.sizes({}, {node.input(0)->type().count()}); }},
      {"Squeeze", squeeze},
      {"Tile", tile},
      {"Transpose", transpose},
      {"Unsqueeze", unsqueeze},
  };
}

}  // namespace tilefuse::frontend
