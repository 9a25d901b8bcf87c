// Resize, and its forerunner Upsample.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "frontend/operators/nn/images.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using enum ir::Function;
using ir::Alignment;
using ir::Filter;
using ir::Shape;
using ir::Size;
using ir::Value;

constexpr ElementType kReal = ElementType::kFloat64;

// What becomes of one axis: see ir::Resize.
struct Target {
  int64_t axis;
  Size count;
  Value* extent = nullptr;  // Null if it is the count.
  ir::Values region;
};

// A vector's elements, as float64 scalars.
ir::Values elements_of(NodeView& node, Value* vector, size_t count, std::string_view role) {
  if (vector->rank() != 1) fail(ErrorKind::kInvalidModel, "its {} is {}, not a vector", role, vector->type());
  const auto length = static_cast<int64_t>(count);
  node.require_equal(vector->shape()[0], length, fmt::format("its {} must have {} elements", role, count));
  Value* reals = node.cast(vector, kReal);
  ir::Values elements;
  for (int64_t i = 0; i < length; ++i)
    elements.push_back(node.reshape(node.add(ir::Slice{0, i, 1}, {reals}), {}));
  return elements;
}

Size floor_of(NodeView& node, Value* real) {
  Value* whole = node.apply(kMin, {node.apply(kFloor, {real}), node.scalar(0x1p62, real)});
  return node.extents_in(node.cast(whole, ElementType::kInt64), "new size").front();
}

Target scaled(NodeView& node, int64_t axis, Value* scale) {
  const Size length = node.input(0)->shape()[axis];
  Value* extent = node.apply(kMul, {size_as(node, length, kReal), scale});
  if (const std::optional<double> known = scale->scalar()) {
    if (!(*known > 0)) fail(ErrorKind::kInvalidModel, "a scale is {}, but must be positive", *known);
    // A product with a short binary fraction is exact, and so has a formula.
    constexpr int64_t kUnit = 256;
    const double units = *known * kUnit;
    if (units == std::floor(units) && units <= INT32_MAX) {
      const int64_t common = std::gcd(std::llround(units), kUnit);
      return {axis, floor_div(length * (std::llround(units) / common), kUnit / common),
              common == kUnit ? nullptr : extent};
    }
  }
  // Rounded to float32 first, as in other runtimes: 0.7f is below 0.7, but ten elements are to become seven.
  return {axis, floor_of(node, node.cast(extent, ElementType::kFloat32)), extent};
}

std::vector<Target> by_scales(NodeView& node, const ir::Axes& axes, Value* scales) {
  const ir::Values each = elements_of(node, scales, axes.size(), "scales");
  std::vector<Target> targets;
  for (size_t i = 0; i < axes.size(); ++i) targets.push_back(scaled(node, axes[i], each[i]));
  return targets;
}

// With `pick`, all the axes take one of their scales.
std::vector<Target> by_sizes(NodeView& node, const ir::Axes& axes, Value* sizes,
                             std::optional<ir::Function> pick) {
  const Shape counts = node.extents_in(sizes, "sizes");
  if (counts.size() != axes.size())
    fail(ErrorKind::kInvalidModel, "it has {} sizes for {} axes", counts.size(), axes.size());
  std::vector<Target> targets;
  for (size_t i = 0; i < axes.size(); ++i) targets.push_back({axes[i], counts[i]});
  if (!pick) return targets;

  const auto length_of = [&](const Target& target) {
    return size_as(node, node.input(0)->shape()[target.axis], kReal);
  };
  Value* common = nullptr;
  for (const Target& target : targets) {
    Value* scale = node.apply(kDiv, {size_as(node, target.count, kReal), length_of(target)});
    common = common ? node.apply(*pick, {common, scale}) : scale;
  }
  for (Target& target : targets) {
    target.extent = node.apply(kMul, {common, length_of(target)});
    target.count = floor_of(node, node.apply(kAdd, {target.extent, node.scalar(0.5, common)}));
  }
  return targets;
}

// The nearest value that an integer type has.
Value* rounded_to(NodeView& node, Value* real, ElementType type) {
  // The largest integers of 64 bits round upwards as doubles, and would wrap.
  const double largest = ir::largest_of(type).as_real();
  Value* high = node.scalar(bits_of(type) < 64 ? largest : std::nextafter(largest, 0), real);
  Value* low = node.scalar(ir::lowest_of(type).as_real(), real);
  return node.cast(node.apply(kMin, {node.apply(kMax, {node.apply(kRound, {real}), low}), high}), type);
}

Value* resized(NodeView& node, ir::Resize op, std::vector<Target> targets) {
  Value* x = node.input(0);
  const Shape lengths = x->shape();
  std::erase_if(targets, [&](const Target& target) {
    const bool is_whole =
        target.region.empty() || (target.region[0]->scalar() == 0 && target.region[1]->scalar() == 1);
    return is_whole && !target.extent && target.count == lengths[target.axis];
  });
  // The last axis is the dearest where it is dense, so it has its turn when the tensor is smallest.
  std::ranges::sort(targets, {}, [&](const Target& target) {
    return ir::always_at_most(target.count, lengths[target.axis]) ? std::pair(0, target.axis)
                                                                  : std::pair(1, -target.axis);
  });
  if (targets.empty()) return x;

  const ElementType type = x->element();
  if (op.interpolates())
    x = node.cast(x, type == ElementType::kFloat32 || bits_of(type) <= 16 ? ElementType::kFloat32 : kReal);
  for (const Target& target : targets) {
    op.axis = target.axis;
    op.count = target.count;
    ir::Values inputs{x, target.extent ? target.extent : size_as(node, target.count, kReal)};
    inputs.insert(inputs.end(), target.region.begin(), target.region.end());
    x = node.add(op, inputs);
  }
  return op.interpolates() && !is_float(type) ? rounded_to(node, x, type) : node.cast(x, type);
}

// Upsample, and Resize in opset 10.
Results upsample(NodeView& node) {
  const size_t rank = node.input(0)->rank();
  const auto filter = choice<Filter>(
      node, "mode", "nearest",
      {{"nearest", Filter::kCeilIfShrinking}, {"linear", Filter::kLinear}, {"bilinear", Filter::kLinear}});
  const ir::Resize op{.filter = filter, .alignment = Alignment::kOrigin};
  if (node.opset() >= 9) return resized(node, op, by_scales(node, ir::all_axes(rank), node.input(1)));

  const auto scales = node.opset() >= 7 ? node.attribute<std::vector<float>>("scales")
                                        : std::vector<float>{1, 1, node.attribute<float>("height_scale"),
                                                             node.attribute<float>("width_scale")};
  const ir::Tensor borrowed{
      ir::TensorView::dense(ElementType::kFloat32, {std::ssize(scales)}, scales.data())};
  return resized(node, op, by_scales(node, ir::all_axes(rank), node.constant(borrowed.cast(kReal))));
}

ir::Resize resize_attributes(NodeView& node) {
  using enum Alignment;
  using enum Filter;
  const auto nearest = choice<Filter>(node, "nearest_mode", "round_prefer_floor",
                                      {{"round_prefer_floor", kRoundHalfDown},
                                       {"round_prefer_ceil", kRoundHalfUp},
                                       {"floor", Filter::kFloor},
                                       {"ceil", Filter::kCeil}});
  return {.filter = choice<Filter>(node, "mode", "nearest",
                                   {{"nearest", nearest}, {"linear", kLinear}, {"cubic", kCubic}}),
          .alignment = choice<Alignment>(node, "coordinate_transformation_mode", "half_pixel",
                                         {{"half_pixel", kHalfPixel},
                                          {"half_pixel_symmetric", kHalfPixelSymmetric},
                                          {"pytorch_half_pixel", kHalfPixelUnlessSingle},
                                          {"tf_half_pixel_for_nn", kHalfPixelOfOutput},
                                          {"align_corners", kCorners},
                                          {"asymmetric", kOrigin},
                                          {"tf_crop_and_resize", kRegion}}),
          .cubic_slope = node.real("cubic_coeff_a", -0.75F),
          .antialias = node.flag("antialias"),
          .excludes_outside = node.flag("exclude_outside"),
          .fill = node.real("extrapolation_value", 0)};
}

Results resize(NodeView& node) {
  if (node.opset() < 11) return upsample(node);
  const size_t rank = node.input(0)->rank();
  const ir::Resize op = resize_attributes(node);
  const ir::Axes axes = resolve_axes(
      std::ranges::to<Shape>(node.optional_attribute<ir::Axes>("axes").value_or(ir::all_axes(rank))), rank);
  const auto pick = choice<std::optional<ir::Function>>(
      node, "keep_aspect_ratio_policy", "stretch",
      {{"stretch", std::nullopt}, {"not_larger", kMin}, {"not_smaller", kMax}});
  Value* region = node.nonempty_input(1);
  Value* scales = node.nonempty_input(2);
  Value* sizes = node.nonempty_input(3);
  if (!scales == !sizes) fail(ErrorKind::kInvalidModel, "it needs either scales or sizes");
  std::vector<Target> targets = scales ? by_scales(node, axes, scales) : by_sizes(node, axes, sizes, pick);
  if (op.alignment == Alignment::kRegion) {
    if (!region) fail(ErrorKind::kInvalidModel, "it has no roi to crop to");
    const ir::Values ends = elements_of(node, region, 2 * axes.size(), "roi");
    for (size_t i = 0; i < axes.size(); ++i) targets[i].region = {ends[i], ends[axes.size() + i]};
  }
  return resized(node, op, targets);
}

}  // namespace

OperatorTable resize_operators() { return {{"Resize", resize}, {"Upsample", upsample}}; }

}  // namespace tilefuse::frontend
