// Operators that make tensors, measure them, or change their shape.
#include <algorithm>
#include <cmath>

#include "frontend/operators/registry.h"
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
  return node.add(ir::Broadcast{require_sizes(node.input(0), "shape")}, {node.reshape(element, {})});
}

// A bound of Range as a size, if it is a whole number. Exporters cast lengths to float for float ranges.
Size whole_number(const Value* value, std::string_view role) {
  const auto* cast = value->producer_as<ir::Elementwise>();
  if (cast && cast->function == ir::Function::kCast && value->element() == ElementType::kFloat32) {
    return require_size(value->producer()->input(0), role);
  }
  const std::optional<double> number = is_float(value->element()) ? value->scalar() : std::nullopt;
  const bool whole = number && *number == std::floor(*number) && std::abs(*number) < 0x1p53;
  return whole ? Size(static_cast<int64_t>(*number)) : require_size(value, role);
}

Size range_length(const Value* start, const Value* limit, const Value* delta) {
  if (delta->scalar() == 0) fail(ErrorKind::kInvalidModel, "its delta is 0");
  if (start->scalar() && limit->scalar() && delta->scalar() && start->element() != ElementType::kInt64) {
    // In the bounds' own precision, as other runtimes do: in double, 0.3f / 0.1f would make four steps.
    const ElementType precision =
        start->element() == ElementType::kFloat32 ? start->element() : ElementType::kFloat64;
    const auto rounded = [&](double value) { return ir::Scalar::real(value).cast(precision).as_real(); };
    const double length = std::ceil(rounded(rounded(*limit->scalar() - *start->scalar()) / *delta->scalar()));
    return length > 0 ? static_cast<int64_t>(std::min(length, 0x1p62)) : 0;
  }
  const Size distance = whole_number(limit, "limit") - whole_number(start, "start");
  return max(-floor_div(-distance, require_constant(whole_number(delta, "delta"), "delta")), 0);
}

Results range(NodeView& node) {
  Value* start = node.reshape(node.input(0), {});
  Value* delta = node.reshape(node.input(2), {});
  const Size length = range_length(start, node.input(1), delta);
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

// A size of 0 copies the input's axis at the same position. A symbolic size is taken at its word, so
// runs where it is 0, and the copy would be something else, have to be refused.
void refuse_runs_that_copy(NodeView& node, const Size& wanted, const Size& copied) {
  const bool vanishes_with_wanted = wanted == copied || floor_div(copied, wanted) * wanted == copied;
  if (!vanishes_with_wanted) {
    node.require_at_most(min(copied, 1), wanted,
                         "a size in the new shape is 0 where the input's axis is not empty");
  }
}

Results reshape(NodeView& node) {
  Value* input = node.input(0);
  Shape target = require_sizes(node.input(1), "shape");
  const bool zero_copies = !node.flag("allowzero");
  for (size_t axis = 0; zero_copies && axis < std::min(target.size(), input->rank()); ++axis) {
    if (target[axis] == 0) target[axis] = input->shape()[axis];
    if (!target[axis].constant()) refuse_runs_that_copy(node, target[axis], input->shape()[axis]);
  }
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
  const std::vector<Size> listed = node.list("axes", 13, 1).value_or(std::vector<Size>());
  const ir::Axes axes = resolve_axes(listed, input->rank());
  Shape kept;
  for (int64_t axis = 0; axis < std::ssize(input->shape()); ++axis) {
    const Size& size = input->shape()[axis];
    if (std::ranges::contains(axes, axis) || (axes.empty() && size == 1)) {
      node.require_equal(size, 1, "a squeezed axis must have size 1");
      continue;
    }
    if (axes.empty() && !size.constant()) {
      // The rank has to be known now.
      node.require_equal(min(max(size - 1, 1 - size), 1), 1,
                         "with no axes given, an axis of varying size may not be 1");
    }
    kept.push_back(size);
  }
  return node.reshape(input, kept);
}

Results unsqueeze(NodeView& node) {
  Shape sizes = node.input(0)->shape();
  const std::optional<std::vector<Size>> listed = node.list("axes", 13, 1);
  if (!listed) fail(ErrorKind::kInvalidModel, "it has no axes");
  ir::Axes axes = resolve_axes(*listed, sizes.size() + listed->size());
  std::ranges::sort(axes);
  for (const int64_t axis : axes) sizes.insert(sizes.begin() + axis, 1);
  return node.reshape(node.input(0), sizes);
}

Results transpose(NodeView& node) {
  ir::Axes reversed = ir::all_axes(node.input(0)->rank());
  std::ranges::reverse(reversed);
  return node.add(ir::Transpose{node.optional_attribute<ir::Axes>("perm").value_or(reversed)},
                  {node.input(0)});
}

Results tile(NodeView& node) {
  Value* result = node.input(0);
  const std::vector<Size> repeats = require_sizes(node.input(1), "repeats");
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
         return node.add(ir::Broadcast{require_sizes(node.input(1), "shape")}, {node.input(0)});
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
