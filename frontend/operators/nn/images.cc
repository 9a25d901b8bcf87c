// Operators that pad an image, rearrange it, or normalize it.
#include "frontend/operators/nn/images.h"

#include <algorithm>
#include <ranges>

#include "frontend/onnx/tensor_proto.h"
#include "frontend/operators/common/runtime_axes.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Function;
using ir::Padding;
using ir::Shape;
using ir::Size;
using ir::Value;

Value* padded(NodeView& node, const ir::Pad& op, Value* x, Value* constant) {
  const Shape none(x->rank());
  if (op.before == none && op.after == none) return x;
  return node.add(op, op.padding == Padding::kConstant ? ir::Values{x, constant} : ir::Values{x});
}

Results pad(NodeView& node) {
  using enum Padding;
  Value* x = node.input(0);
  const auto padding =
      choice<Padding>(node, "mode", "constant",
                      {{"constant", kConstant}, {"edge", kEdge}, {"reflect", kReflect}, {"wrap", kWrap}});
  const std::optional<Shape> pads = node.list("pads", 11, 1);
  if (!pads) fail(ErrorKind::kInvalidModel, "it has no pads");
  Value* listed = node.optional_input(3);
  const Shape axes = listed ? node.sizes_in(listed, "axes") : std::ranges::to<Shape>(ir::all_axes(x->rank()));
  if (pads->size() != 2 * axes.size())
    fail(ErrorKind::kInvalidModel, "it has {} pads for {} axes", pads->size(), axes.size());
  const auto middle = pads->begin() + std::ssize(axes);
  const Shape none(x->rank());
  const ir::Pad op{padding, by_axis(node, axes, {pads->begin(), middle}, none),
                   by_axis(node, axes, {middle, pads->end()}, none)};

  Value* given = node.nonempty_input(2);
  return padded(
      node, op, x,
      given ? node.reshape(given, {}) : node.scalar(node.opset() < 11 ? node.real("value", 0) : 0, x));
}

Results center_crop_pad(NodeView& node) {
  Value* x = node.input(0);
  const Shape wanted = node.extents_in(node.input(1), "shape");
  const ir::Axes listed = node.optional_attribute<ir::Axes>("axes").value_or(ir::all_axes(x->rank()));
  const ir::Axes axes = resolve_axes(std::ranges::to<Shape>(listed), x->rank());
  if (wanted.size() != axes.size())
    fail(ErrorKind::kInvalidModel, "it has {} sizes for {} axes", wanted.size(), axes.size());
  ir::Pad op{Padding::kConstant, Shape(x->rank()), Shape(x->rank())};
  for (size_t i = 0; i < axes.size(); ++i) {
    // An odd element is added, or taken away, at the end.
    const Size growth = wanted[i] - x->shape()[axes[i]];
    op.before[axes[i]] = floor_div(growth + is_less(growth, 0), 2);
    op.after[axes[i]] = growth - op.before[axes[i]];
  }
  return padded(node, op, x, node.scalar(0, x));
}

// What DepthToSpace and SpaceToDepth both read.
struct Blocks {
  explicit Blocks(NodeView& node)
      : side(node.attribute<int64_t>("blocksize")), shape(node.input(0)->shape()) {
    if (side < 1 || shape.size() != 4)
      fail(ErrorKind::kInvalidModel, "{} has no blocks of size {}", node.input(0)->type(), side);
    channels_come_first = choice<bool>(node, "mode", "DCR", {{"DCR", false}, {"CRD", true}});
  }

  int64_t side;
  Shape shape;
  bool channels_come_first;  // In the depth, before the place in the block.
};

Value* rearranged(NodeView& node, const Shape& split, const ir::Axes& order, const Shape& merged) {
  return node.reshape(node.add(ir::Transpose{order}, {node.reshape(node.input(0), split)}), merged);
}

Results depth_to_space(NodeView& node) {
  const auto [side, shape, channels_come_first] = Blocks(node);
  const Size channels = divided(node, shape[1], Size(side) * side, "the channels do not make whole blocks");
  const Shape result{shape[0], channels, shape[2] * side, shape[3] * side};
  return channels_come_first ? rearranged(node, {shape[0], channels, side, side, shape[2], shape[3]},
                                          {0, 1, 4, 2, 5, 3}, result)
                             : rearranged(node, {shape[0], side, side, channels, shape[2], shape[3]},
                                          {0, 3, 4, 1, 5, 2}, result);
}

Results space_to_depth(NodeView& node) {
  const auto [side, shape, channels_come_first] = Blocks(node);
  const Size rows = divided(node, shape[2], side, "the height is not a whole number of blocks");
  const Size columns = divided(node, shape[3], side, "the width is not a whole number of blocks");
  return rearranged(node, {shape[0], shape[1], rows, side, columns, side},
                    channels_come_first ? ir::Axes{0, 1, 3, 5, 2, 4} : ir::Axes{0, 3, 5, 1, 2, 4},
                    {shape[0], shape[1] * side * side, rows, columns});
}

// Applies the second and third inputs, a scale and a bias, along the middle one of three axes.
Value* scaled_and_shifted(NodeView& node, Value* x) {
  const Size count = x->shape()[1];
  const auto column = [&](Value* parameter) {
    if (parameter->rank() != 1) fail(ErrorKind::kInvalidModel, "{} is not a vector", parameter->type());
    return node.reshape(parameter, {count, 1});
  };
  return node.apply(Function::kAdd,
                    {node.apply(Function::kMul, {x, column(node.input(1))}), column(node.input(2))});
}

Value* normalized(NodeView& node, Value* rows) {
  return node.add(ir::Normalize{node.real("epsilon", 1e-5F)}, {rows});
}

Results instance_normalization(NodeView& node) {
  Value* x = image_input(node);
  Value* rows = node.reshape(x, with_spatial(x, {ir::product(spatial_shape(x))}));
  return node.reshape(scaled_and_shifted(node, normalized(node, rows)), x->shape());
}

Results group_normalization(NodeView& node) {
  Value* x = image_input(node, kFirstSpatialAxis);
  const auto groups = node.attribute<int64_t>("num_groups");
  if (groups < 1) fail(ErrorKind::kInvalidModel, "it has {} groups", groups);
  const Size members =
      divided(node, x->shape()[kChannelAxis], groups, "the channels do not make equal groups");
  const Size area = ir::product(spatial_shape(x));
  Value* rows = node.reshape(x, {x->shape()[0], groups, members * area});

  // Normalize works in float32 at the least, so only a wider stash type needs a cast.
  const ElementType stash = element_type_from_onnx(node.integer("stash_type", 1));
  if (stash == ElementType::kFloat64) rows = node.cast(rows, stash);
  rows = node.cast(normalized(node, rows), x->element());
  // Before opset 21, a group's channels share their scale and bias.
  if (node.opset() >= 21) rows = node.reshape(rows, with_spatial(x, {area}));
  return node.reshape(scaled_and_shifted(node, rows), x->shape());
}

ir::Axes normalized_axes(NodeView& node) {
  if (node.opset() < 9) return node.flag("across_channels") ? ir::Axes{0, 1, 2, 3} : ir::Axes{0, 2, 3};
  const ir::Axes listed = node.optional_attribute<ir::Axes>("axes").value_or(ir::Axes{0, 2, 3});
  return listed.empty() ? ir::all_axes(node.input(0)->rank()) : listed;
}

Results mean_variance_normalization(NodeView& node) {
  using enum Function;
  constexpr double kLeastDeviation = 1e-9;
  Value* x = node.input(0);
  ir::Reduce mean{ir::Reduction::kMean,
                  resolve_axes(std::ranges::to<Shape>(normalized_axes(node)), x->rank())};
  std::ranges::sort(mean.axes);
  Value* centered = node.apply(kSub, {x, node.add(mean, {x})});
  if (node.opset() < 9 && !node.flag("normalize_variance", true)) return centered;
  Value* deviation = node.apply(kSqrt, {node.add(mean, {node.apply(kMul, {centered, centered})})});
  return node.apply(kDiv, {centered, node.apply(kAdd, {deviation, node.scalar(kLeastDeviation, x)})});
}

}  // namespace

OperatorTable image_operators() {
  return {
      {"CenterCropPad", center_crop_pad},
      {"DepthToSpace", depth_to_space},
      {"GroupNormalization", group_normalization},
      {"InstanceNormalization", instance_normalization},
      {"MeanVarianceNormalization", in_float32(mean_variance_normalization)},
      {"Pad", pad},
      {"SpaceToDepth", space_to_depth},
  };
}

}  // namespace tilefuse::frontend
