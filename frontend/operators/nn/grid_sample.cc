// Grids of points, and reading an image at them.
#include <array>
#include <ranges>

#include "frontend/operators/nn/images.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/roi_align.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using enum ir::Function;
using ir::Shape;
using ir::Size;
using ir::Value;

enum class Filter { kNearest, kLinear, kCubic };

Results affine_grid(NodeView& node) {
  Value* theta = node.input(0);
  const Shape shape = node.extents_in(node.input(1), "size");
  const bool aligns_corners = node.flag("align_corners");
  const int64_t rank = std::ssize(shape) - kFirstSpatialAxis;
  if (rank < 1 || theta->rank() != 3)
    fail(ErrorKind::kInvalidModel, "{} cannot transform an image of {}", theta->type(),
         ir::format_shape(shape));
  const Shape needed{shape[0], rank, rank + 1};
  for (size_t axis = 0; axis < needed.size(); ++axis)
    node.require_equal(theta->shape()[axis], needed[axis], "its theta does not suit its size");

  // Each column of theta, as [batch, 1..., rank], belongs to one axis: the first to the last.
  const auto column = [&](int64_t index) {
    return node.reshape(node.add(ir::Slice{2, index, 1}, {theta}),
                        joined(joined({theta->shape()[0]}, Shape(rank, 1)), {rank}));
  };
  Value* grid = column(rank);
  for (int64_t i = 0; i < rank; ++i) {
    const Size& length = shape[shape.size() - 1 - i];
    Value* twice = with(node, kMul, node.cast(positions(node, length), theta->element()), 2);
    Value* from_start = aligns_corners ? twice : with(node, kAdd, twice, 1);
    Value* span = size_as(node, aligns_corners ? max(length - 1, 1) : length, theta->element());
    Value* line = with(node, kSub, node.apply(kDiv, {from_start, span}), 1);
    grid = node.apply(
        kAdd, {grid, node.apply(kMul, {node.reshape(line, joined({length}, Shape(i + 1, 1))), column(i)})});
  }
  return grid;
}

// The elements of one axis that points are made from, as [batch, points, taps].
struct Taps {
  Value* positions;  // Whole numbers, which may lie outside the axis.
  Value* weights;    // Null if there is one tap.
};

Taps taps_around(NodeView& node, Value* points, Filter filter) {
  if (filter == Filter::kNearest) return {node.apply(kRound, {points}), nullptr};
  const int64_t radius = filter == Filter::kCubic ? 2 : 1;
  Value* offsets = with(node, kSub, node.cast(frontend::positions(node, 2 * radius), points->element()),
                        static_cast<double>(radius - 1));
  Value* positions = node.apply(kAdd, {node.apply(kFloor, {points}), offsets});
  Value* distance = node.apply(kAbs, {node.apply(kSub, {positions, points})});
  if (filter == Filter::kLinear) return {positions, node.apply(kSub, {node.scalar(1, distance), distance})};

  const auto cubic = [&](const std::array<double, 4>& coefficients) {
    Value* sum = node.scalar(coefficients[0], distance);
    for (const double next : coefficients | std::views::drop(1))
      sum = with(node, kAdd, node.apply(kMul, {sum, distance}), next);
    return sum;
  };
  return {positions, node.apply(kSelect, {with(node, kLess, distance, 1), cubic({1.25, -2.25, 0, 1}),
                                          cubic({-0.75, 3.75, -6, 3})})};
}

// Mirrors positions into an axis: about its end elements if `aligns_corners`, and else about their far edges.
Value* reflected(NodeView& node, Value* positions, const Size& length, bool aligns_corners) {
  const Size period = aligns_corners ? max(2 * length - 2, 1) : 2 * length;
  Value* phase = node.apply(kMod, {positions, size_as(node, period, positions->element())});
  Value* mirror = size_as(node, aligns_corners ? period : period - 1, positions->element());
  return node.apply(kMin, {phase, node.apply(kSub, {mirror, phase})});
}

// Gathers all the channels at each tap of each point, and multiplies them by the taps' weights.
Results grid_sample(NodeView& node) {
  using ir::Padding;
  const ElementType type = node.input(0)->element();  // The grid's may differ.
  node.widen_half_inputs();
  Value* image = image_input(node);
  Value* grid = node.input(1);
  const auto filter = choice<Filter>(node, "mode", "linear",
                                     {{"nearest", Filter::kNearest},
                                      {"linear", Filter::kLinear},
                                      {"bilinear", Filter::kLinear},
                                      {"cubic", Filter::kCubic},
                                      {"bicubic", Filter::kCubic}});
  const auto padding = choice<Padding>(
      node, "padding_mode", "zeros",
      {{"zeros", Padding::kConstant}, {"border", Padding::kEdge}, {"reflection", Padding::kReflect}});
  const bool aligns_corners = node.flag("align_corners");
  const Shape lengths = spatial_shape(image);
  const int64_t rank = std::ssize(lengths);
  const Size batch = image->shape()[0];
  if (grid->rank() != image->rank() || !is_float(grid->element()))
    fail(ErrorKind::kInvalidModel, "{} is no grid for {}", grid->type(), image->type());
  if (filter != Filter::kNearest && !is_float(image->element()))
    fail(ErrorKind::kUnsupported, "it interpolates only floats, not {}", image->type());
  node.require_equal(grid->shape().front(), batch, "the grid and the input differ in their batch");
  node.require_equal(grid->shape().back(), rank, "the grid needs a coordinate for each spatial axis");
  const Shape result = with_spatial(image, {grid->shape().begin() + 1, grid->shape().end() - 1});
  const Size points = ir::product(std::span(result).subspan(kFirstSpatialAxis));
  grid = node.reshape(grid, {batch, points, rank});

  // Zeros are the edge of an image that has a margin of them.
  const int64_t margin = padding == Padding::kConstant ? 1 : 0;
  if (margin > 0) {
    const Shape margins = joined(Shape(kFirstSpatialAxis), Shape(rank, margin));
    image = node.add(ir::Pad{Padding::kConstant, margins, margins}, {image, node.scalar(0, image)});
  }
  // Every tap so far with every tap of another axis.
  const auto crossed = [&](ir::Function function, Value* outer, Value* inner) {
    Value* pairs = node.apply(function, {node.reshape(outer, joined(outer->shape(), {1})),
                                         node.reshape(inner, {batch, points, 1, inner->shape().back()})});
    return node.reshape(pairs, {batch, points, outer->shape().back() * inner->shape().back()});
  };
  Value* rows = node.reshape(node.add(ir::Iota{batch}, {}), {batch, 1, 1});
  Value* weights = nullptr;
  for (int64_t i = 0; i < rank; ++i) {
    Value* from_start = with(node, kAdd, node.add(ir::Slice{2, rank - 1 - i, 1}, {grid}), 1);
    Value* twice = node.apply(
        kMul, {from_start, size_as(node, aligns_corners ? lengths[i] - 1 : lengths[i], grid->element())});
    Value* place = with(node, kDiv, aligns_corners ? twice : with(node, kSub, twice, 1), 2);
    // Further out, all taps meet the same edge. An infinite place would have no weights.
    if (padding != Padding::kReflect)
      place = node.apply(kMin, {with(node, kMax, place, -3), size_as(node, lengths[i] + 2, grid->element())});
    Taps taps = taps_around(node, place, filter);
    if (padding == Padding::kReflect)
      taps.positions = reflected(node, taps.positions, lengths[i], aligns_corners);
    const Size stored = lengths[i] + 2 * margin;
    Value* shifted = with(node, kMax, with(node, kAdd, taps.positions, static_cast<double>(margin)), 0);
    Value* inside = node.apply(kMin, {shifted, size_as(node, stored - 1, grid->element())});
    rows = crossed(kAdd, node.apply(kMul, {rows, node.sizes({}, {stored})}),
                   node.cast(inside, ElementType::kInt64));
    weights = weights ? crossed(kMul, weights, taps.weights) : taps.weights;
  }

  const Size area = ir::product(spatial_shape(image));
  const ir::Transpose swap{{0, 2, 1}};
  Value* table = node.reshape(node.add(swap, {node.reshape(image, with_spatial(image, {area}))}),
                              {batch * area, result[kChannelAxis]});
  Value* samples = node.add(ir::Gather{0}, {table, rows});
  if (weights) {
    Value* row =
        node.reshape(node.cast(weights, image->element()), {batch, points, 1, weights->shape().back()});
    samples = node.add(ir::MatMul{}, {row, samples});
  }
  samples = node.cast(samples, type);
  return node.reshape(node.add(swap, {node.reshape(samples, {batch, points, result[kChannelAxis]})}), result);
}

Results roi_align(NodeView& node) {
  const ir::RoiAlign op{.rows = node.integer("output_height", 1),
                        .columns = node.integer("output_width", 1),
                        .scale = node.real("spatial_scale", 1),
                        .samples = node.integer("sampling_ratio", 0),
                        .half_pixel = choice<bool>(node, "coordinate_transformation_mode",
                                                   node.opset() >= 16 ? "half_pixel" : "output_half_pixel",
                                                   {{"half_pixel", true}, {"output_half_pixel", false}}),
                        .takes_max = choice<bool>(node, "mode", "avg", {{"avg", false}, {"max", true}})};
  return node.add(op, node.inputs());
}

}  // namespace

OperatorTable grid_operators() {
  return {{"AffineGrid", in_float32(affine_grid)}, {"GridSample", grid_sample}, {"RoiAlign", roi_align}};
}

}  // namespace tilefuse::frontend
