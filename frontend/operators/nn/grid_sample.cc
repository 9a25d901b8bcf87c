// Grids of points, and reading an image at them.
#include <array>
#include <ranges>

#include "frontend/operators/nn/images.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/interpolate.h"
#include "ir/ops/roi_align.h"
#include "ir/ops/roi_pool.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using enum ir::Function;
using ir::Padding;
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

// Of the nearest or the cubic filter.
Taps taps_around(NodeView& node, Value* points, Filter filter) {
  if (filter == Filter::kNearest) return {node.apply(kRound, {points}), nullptr};
  Value* offsets = with(node, kSub, node.cast(frontend::positions(node, 4), points->element()), 1);
  Value* positions = node.apply(kAdd, {node.apply(kFloor, {points}), offsets});
  Value* distance = node.apply(kAbs, {node.apply(kSub, {positions, points})});
  const auto cubic = [&](const std::array<double, 4>& coefficients) {
    Value* sum = node.scalar(coefficients[0], distance);
    for (const double next : coefficients | std::views::drop(1))
      sum = with(node, kAdd, node.apply(kMul, {sum, distance}), next);
    return sum;
  };
  return {positions, node.apply(kSelect, {with(node, kLess, distance, 1), cubic({1.25, -2.25, 0, 1}),
                                          cubic({-0.75, 3.75, -6, 3})})};
}

// How GridSample reads an image. Its places count in elements, as [batch, points, 1] for each spatial axis.
class Sampler {
 public:
  explicit Sampler(NodeView& node)
      : node_(node),
        filter_(choice<Filter>(node, "mode", "linear",
                               {{"nearest", Filter::kNearest},
                                {"linear", Filter::kLinear},
                                {"bilinear", Filter::kLinear},
                                {"cubic", Filter::kCubic},
                                {"bicubic", Filter::kCubic}})),
        padding_(choice<Padding>(
            node, "padding_mode", "zeros",
            {{"zeros", Padding::kConstant}, {"border", Padding::kEdge}, {"reflection", Padding::kReflect}})),
        aligns_corners_(node.flag("align_corners")) {}

  // From a coordinate that goes from -1 to 1 over the axis.
  Value* place_of(Value* coordinate, const Size& length) const {
    Value* twice =
        node_.apply(kMul, {with(node_, kAdd, coordinate, 1),
                           size_as(node_, aligns_corners_ ? length - 1 : length, coordinate->element())});
    return with(node_, kDiv, aligns_corners_ ? twice : with(node_, kSub, twice, 1), 2);
  }

  // As [batch, points, channels].
  Value* read(Value* image, const ir::Values& places) const {
    if (filter_ != Filter::kNearest && !is_float(image->element()))
      image = node_.cast(image, ElementType::kFloat64);
    return filter_ == Filter::kLinear ? interpolated(image, places) : gathered(image, places);
  }

 private:
  Value* clamped(Value* x, double least, const Size& most) const {
    return node_.apply(kMin, {with(node_, kMax, x, least), size_as(node_, most, x->element())});
  }

  // Mirrors places into an axis: about its end elements if corners are aligned, and else about their far
  // edges.
  Value* reflected(Value* x, const Size& length) const {
    if (padding_ != Padding::kReflect) return x;
    const Size period = aligns_corners_ ? max(2 * length - 2, 1) : 2 * length;
    Value* phase = node_.apply(kMod, {x, size_as(node_, period, x->element())});
    Value* mirror = size_as(node_, aligns_corners_ ? period : period - 1, x->element());
    return node_.apply(kMin, {phase, node_.apply(kSub, {mirror, phase})});
  }

  // Between two elements, padding the taps is the same as moving the place into the image.
  Value* interpolated(Value* image, ir::Values places) const {
    if (places[0]->element() == ElementType::kFloat64) image = node_.cast(image, ElementType::kFloat64);
    for (const auto& [place, length] : std::views::zip(places, spatial_shape(image))) {
      if (padding_ != Padding::kConstant) place = clamped(reflected(place, length), 0, length - 1);
      place = node_.cast(place, image->element());
    }
    Value* ones = node_.add(ir::Broadcast{places[0]->shape()}, {node_.scalar(1, image)});
    return node_.add(ir::Interpolate{}, {image, unsqueeze(node_, node_.add(ir::Concat{2}, places), 2), ones});
  }

  // Gathers all the channels at each tap of each point, and multiplies them by the taps' weights.
  Value* gathered(Value* image, const ir::Values& places) const {
    const Shape lengths = spatial_shape(image);
    const Size batch = image->shape()[0];
    const Size channels = image->shape()[kChannelAxis];
    const Size points = places[0]->shape()[1];
    // Zeros are the edge of an image that has a margin of them.
    const int64_t margin = padding_ == Padding::kConstant ? 1 : 0;
    if (margin > 0) {
      const Shape margins = joined(Shape(kFirstSpatialAxis), Shape(lengths.size(), margin));
      image = node_.add(ir::Pad{Padding::kConstant, margins, margins}, {image, node_.scalar(0, image)});
    }
    // Every tap so far with every tap of another axis.
    const auto crossed = [&](ir::Function function, Value* outer, Value* inner) {
      Value* pairs = node_.apply(function, {node_.reshape(outer, joined(outer->shape(), {1})),
                                            node_.reshape(inner, {batch, points, 1, inner->shape().back()})});
      return node_.reshape(pairs, {batch, points, outer->shape().back() * inner->shape().back()});
    };
    Value* rows = positions(node_, batch, 2);
    Value* weights = nullptr;
    for (const auto& [place, length] : std::views::zip(places, lengths)) {
      // Further out, all taps meet the same edge. An infinite place would have no weights.
      const Taps taps =
          taps_around(node_, padding_ == Padding::kReflect ? place : clamped(place, -3, length + 2), filter_);
      const Size stored = length + 2 * margin;
      Value* shifted = with(node_, kAdd, reflected(taps.positions, length), static_cast<double>(margin));
      rows = crossed(kAdd, with_size(node_, kMul, rows, stored),
                     node_.cast(clamped(shifted, 0, stored - 1), ElementType::kInt64));
      weights = weights ? crossed(kMul, weights, taps.weights) : taps.weights;
    }

    const Size area = ir::product(spatial_shape(image));
    Value* table = swap_axes(node_, node_.reshape(image, {batch, channels, area}), 1, 2);
    Value* samples = node_.add(ir::Gather{0}, {node_.reshape(table, {batch * area, channels}), rows});
    if (weights)
      samples =
          node_.add(ir::MatMul{}, {unsqueeze(node_, node_.cast(weights, image->element()), 2), samples});
    return node_.reshape(samples, {batch, points, channels});
  }

  NodeView& node_;
  Filter filter_;
  Padding padding_;
  bool aligns_corners_;
};

Results grid_sample(NodeView& node) {
  const ElementType type = node.input(0)->element();  // The grid's may differ.
  node.widen_half_inputs();
  Value* image = image_input(node);
  Value* grid = node.input(1);
  const Sampler sampler(node);
  const Shape lengths = spatial_shape(image);
  const int64_t rank = std::ssize(lengths);
  const Size batch = image->shape()[0];
  if (grid->rank() != image->rank() || !is_float(grid->element()))
    fail(ErrorKind::kInvalidModel, "{} is no grid for {}", grid->type(), image->type());
  node.require_equal(grid->shape().front(), batch, "the grid and the input differ in their batch");
  node.require_equal(grid->shape().back(), rank, "the grid needs a coordinate for each spatial axis");
  const Shape result = with_spatial(image, {grid->shape().begin() + 1, grid->shape().end() - 1});
  grid = node.reshape(grid, {batch, ir::product(std::span(result).subspan(kFirstSpatialAxis)), rank});

  // A point's first coordinate is that of the last axis.
  ir::Values places;
  for (int64_t i = 0; i < rank; ++i)
    places.push_back(sampler.place_of(node.add(ir::Slice{2, rank - 1 - i, 1}, {grid}), lengths[i]));
  return node.reshape(swap_axes(node, node.cast(sampler.read(image, places), type), 1, 2), result);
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

Results max_roi_pool(NodeView& node) {
  const auto bins = node.attribute<ir::Axes>("pooled_shape");
  if (bins.size() != 2)
    fail(ErrorKind::kInvalidModel, "its pooled_shape is {}, not two sizes", format_list(bins));
  return node.add(ir::RoiPool{bins[0], bins[1], node.real("spatial_scale", 1)}, node.inputs());
}

}  // namespace

OperatorTable grid_operators() {
  return {
      {"AffineGrid", in_float32(affine_grid)},
      {"GridSample", grid_sample},
      {"MaxRoiPool", max_roi_pool},
      {"RoiAlign", roi_align},
  };
}

}  // namespace tilefuse::frontend
