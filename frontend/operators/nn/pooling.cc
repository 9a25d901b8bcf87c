// Operators that combine the elements of windows, and those that spread them out again.
#include <algorithm>
#include <ranges>

#include "frontend/operators/common/window_attributes.h"
#include "frontend/operators/nn/images.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Function;
using ir::Pooling;
using ir::Shape;
using ir::Size;
using ir::Value;

Shape kernel_shape(NodeView& node, size_t rank) {
  const auto taps = node.attribute<ir::Axes>("kernel_shape");
  if (taps.size() != rank || std::ranges::min(taps) < 1 || std::ranges::max(taps) > ir::Pool::kLargestStep)
    fail(ErrorKind::kInvalidModel, "{} is no window for {} spatial axes", format_list(taps), rank);
  return {taps.begin(), taps.end()};
}

// One op for each spatial axis, but for those that would change nothing.
std::vector<ir::Pool> pools_of(NodeView& node, Pooling pooling) {
  const Shape lengths = spatial_shape(image_input(node));
  const size_t rank = lengths.size();
  const Shape taps = kernel_shape(node, rank);
  const ir::Axes strides = numbers(node, "strides", rank, 1);
  const ir::Axes dilations = numbers(node, "dilations", rank, 1);
  const Pads pads(node, rank);
  const bool rounds_up = node.flag("ceil_mode");

  std::vector<ir::Pool> pools;
  for (size_t i = 0; i < rank; ++i) {
    const Size& length = lengths[i];
    const int64_t axis = kFirstSpatialAxis + static_cast<int64_t>(i);
    ir::Pool pool{pooling,        axis,         taps[i].constant_term(), strides[i], dilations[i],
                  pads.before(i), pads.after(i)};
    if (pads.is_same()) {
      pool.count = ceil_div(length, pool.stride);
      const Size total = max((pool.count - 1) * pool.stride + pool.span() - length, 0);
      pool.before = pads.leading_share(total);
      pool.after = max(total - pool.before, 0);
    } else {
      // Windows start below this limit. Rounding up lets one overhang, but not start in the padding after.
      const Size slack =
          rounds_up ? min(pool.after - pool.span() + pool.stride, 0) : pool.after - pool.span() + 1;
      const Size limit = pool.before + length + slack;
      pool.count = ceil_div(limit, pool.stride);
      // Where a window is too large by less than a stride, ONNX's formula gives no elements, but its shape
      // inference and ONNX Runtime give one.
      if (!rounds_up && pool.stride > 1)
        node.require_at_most(min(limit + pool.stride - 1, 1), pool.count,
                             "the window is larger than the padded input");
    }
    if (pool.taps > 1 || pool.stride > 1 || pool.count != length) pools.push_back(pool);
  }
  return pools;
}

Value* pooled(NodeView& node, Value* x, Pooling pooling) {
  for (const ir::Pool& pool : pools_of(node, pooling)) x = node.add(pool, {x});
  return x;
}

// Where each element lies in a dense tensor, in which the spatial axes may be reversed.
Value* flat_positions(NodeView& node, const Value* image, bool is_reversed) {
  Shape stored = image->shape();
  ir::Axes order = ir::all_axes(stored.size());
  if (is_reversed) {
    std::reverse(stored.begin() + kFirstSpatialAxis, stored.end());
    std::reverse(order.begin() + kFirstSpatialAxis, order.end());
  }
  return node.add(ir::Transpose{order}, {node.reshape(node.add(ir::Iota{ir::product(stored)}, {}), stored)});
}

Results max_pool(NodeView& node) {
  Value* maxima = image_input(node);
  const bool is_column_major = node.flag("storage_order");
  if (!node.has_optional_outputs()) return pooled(node, maxima, Pooling::kMax);

  // From the last axis to the first, which finds the maximum that comes first in row-major order.
  Value* indices = flat_positions(node, maxima, is_column_major);
  for (const ir::Pool& pool : pools_of(node, Pooling::kMax) | std::views::reverse) {
    ir::Pool search = pool;
    search.pooling = Pooling::kArgMax;
    indices = node.add(ir::GatherElements{pool.axis}, {indices, node.add(search, {maxima})});
    maxima = node.add(pool, {maxima});
  }
  return ir::Values{maxima, indices};
}

Results average_pool(NodeView& node) {
  return pooled(node, node.input(0), node.flag("count_include_pad") ? Pooling::kPaddedMean : Pooling::kMean);
}

Value* globally(NodeView& node, Value* x, ir::Reduction reduction) {
  ir::Axes axes = ir::all_axes(image_input(node, kFirstSpatialAxis)->rank());
  axes.erase(axes.begin(), axes.begin() + kFirstSpatialAxis);
  return axes.empty() ? x : node.add(ir::Reduce{reduction, axes}, {x});
}

OperatorImporter global_pool(ir::Reduction reduction) {
  return [=](NodeView& node) { return globally(node, node.input(0), reduction); };
}

// sum(|x|^p)^(1/p)
template <class Sum>
Value* lp_norm(NodeView& node, Value* x, const Sum& sum) {
  using enum Function;
  const auto p = static_cast<double>(node.integer("p", 2));
  if (p < 1) fail(ErrorKind::kInvalidModel, "its p is {}, but must be positive", p);
  if (p == 2) return node.apply(kSqrt, {sum(node.apply(kMul, {x, x}))});
  Value* total = sum(node.apply(kPow, {node.apply(kAbs, {x}), node.scalar(p, x)}));
  return node.apply(kPow, {total, node.scalar(1 / p, x)});
}

Results lp_pool(NodeView& node) {
  return lp_norm(node, node.input(0), [&](Value* terms) { return pooled(node, terms, Pooling::kSum); });
}

Results global_lp_pool(NodeView& node) {
  return lp_norm(node, node.input(0),
                 [&](Value* terms) { return globally(node, terms, ir::Reduction::kSum); });
}

Results lp_normalization(NodeView& node) {
  Value* x = node.input(0);
  const ir::Reduce sum{ir::Reduction::kSum, {resolve_axis(node.integer("axis", -1), x->rank())}};
  x = node.apply(Function::kDiv, {x, safe_scale(node, x, sum.axes)});
  Value* norm = lp_norm(node, x, [&](Value* terms) { return node.add(sum, {terms}); });
  Value* zero = node.scalar(0, x);
  return node.apply(Function::kSelect, {node.apply(Function::kEqual, {norm, zero}), zero,
                                        node.apply(Function::kDiv, {x, norm})});
}

Results local_response_normalization(NodeView& node) {
  using enum Function;
  Value* x = image_input(node, kFirstSpatialAxis);
  const auto size = node.attribute<int64_t>("size");
  if (size < 1) fail(ErrorKind::kInvalidModel, "its size is {}, but must be positive", size);
  const double alpha = node.real("alpha", 1e-4F);
  const double bias = node.real("bias", 1);
  const ir::Pool neighbours{.pooling = Pooling::kSum,
                            .axis = kChannelAxis,
                            .taps = size,
                            .before = (size - 1) / 2,
                            .after = size / 2,
                            .count = x->shape()[kChannelAxis]};
  Value* squares = node.add(neighbours, {node.apply(kMul, {x, x})});
  Value* base = node.apply(
      kAdd,
      {node.apply(kMul, {squares, node.scalar(alpha / static_cast<double>(size), x)}), node.scalar(bias, x)});
  Value* exponent = node.scalar(-node.real("beta", 0.75F), x);
  // A power has no vector form, but of a positive base it needs none.
  Value* factor = bias > 0 && alpha >= 0
                      ? node.apply(kExp, {node.apply(kMul, {node.apply(kLog, {base}), exponent})})
                      : node.apply(kPow, {base, exponent});
  return node.apply(kMul, {x, factor});
}

// Zeros of `shape`, with updates[i] put at positions[i] of the first axis.
Value* scattered(NodeView& node, const Shape& shape, Value* positions, Value* updates, Function combine) {
  Value* zeros = node.add(ir::Broadcast{shape}, {node.scalar(0, updates)});
  return node.add(ir::ScatterNd{combine},
                  {zeros, node.reshape(positions, {positions->type().count(), 1}), updates});
}

// The indices count in the result, whether the window or output_shape gives its size.
Results max_unpool(NodeView& node) {
  Value* x = image_input(node);
  Shape lengths = spatial_shape(x);
  const size_t rank = lengths.size();
  const Shape taps = kernel_shape(node, rank);
  const ir::Axes strides = numbers(node, "strides", rank, 1);
  const ir::Axes pads = numbers(node, "pads", 2 * rank, 0);
  for (size_t i = 0; i < rank; ++i)
    lengths[i] = (lengths[i] - 1) * strides[i] + taps[i] - pads[i] - pads[rank + i];
  if (Value* given = node.optional_input(2)) {
    const Shape wanted = node.extents_in(given, "output_shape");
    if (wanted.size() != x->rank())
      fail(ErrorKind::kInvalidModel, "its output_shape has {} sizes for {}", wanted.size(), x->type());
    for (const int64_t axis : {int64_t{0}, kChannelAxis})
      node.require_equal(wanted[axis], x->shape()[axis],
                         "its output_shape has another batch or other channels");
    lengths.assign(wanted.begin() + kFirstSpatialAxis, wanted.end());
  }
  const Shape shape = with_spatial(x, lengths);
  Value* flat = scattered(node, {ir::product(shape)}, node.input(1), node.reshape(x, {x->type().count()}),
                          Function::kCast);
  return node.reshape(flat, shape);
}

// Adds the columns up in the padded image, and then cuts the padding off.
Results columns_to_image(NodeView& node) {
  Value* columns = node.input(0);
  const Shape lengths = node.extents_in(node.input(1), "image_shape");
  const Shape taps = node.extents_in(node.input(2), "block_shape");
  const size_t rank = lengths.size();
  if (columns->rank() != 3 || rank == 0 || taps.size() != rank) {
    fail(ErrorKind::kInvalidModel, "{} does not hold blocks of {} in an image of {}", columns->type(),
         ir::format_shape(taps), ir::format_shape(lengths));
  }
  const ir::Axes strides = numbers(node, "strides", rank, 1);
  const ir::Axes dilations = numbers(node, "dilations", rank, 1);
  const ir::Axes pads = numbers(node, "pads", 2 * rank, 0);

  Value* positions = node.sizes({1, 1}, {0});  // As [taps, windows].
  Shape padded;
  ir::Pad crop{ir::Padding::kConstant, Shape(kFirstSpatialAxis), Shape(kFirstSpatialAxis)};
  const auto times = [&](Value* x, const Size& factor) {
    return node.apply(Function::kMul, {x, node.sizes({}, {factor})});
  };
  const auto steps = [&](const Shape& shape, int64_t step) {
    return times(node.reshape(node.add(ir::Iota{ir::product(shape)}, {}), shape), step);
  };
  for (size_t i = 0; i < rank; ++i) {
    node.require_at_most(1, taps[i], "a block is empty");
    padded.push_back(lengths[i] + pads[i] + pads[rank + i]);
    crop.before.emplace_back(-pads[i]);
    crop.after.emplace_back(-pads[rank + i]);
    const Size windows = ceil_div(padded[i] - (taps[i] - 1) * dilations[i], strides[i]);
    Value* inner =
        node.apply(Function::kAdd, {steps({taps[i], 1, 1}, dilations[i]), steps({windows}, strides[i])});
    const Shape so_far = positions->shape();
    Value* outer = times(node.reshape(positions, {so_far[0], 1, so_far[1], 1}), padded[i]);
    positions = node.reshape(node.apply(Function::kAdd, {outer, inner}),
                             node.named({so_far[0] * taps[i], so_far[1] * windows}));
  }

  const Size batch = columns->shape()[0];
  const Size channels = floor_div(columns->shape()[1], max(positions->shape()[0], 1));
  node.require_equal(columns->shape()[2], positions->shape()[1], "the image has another number of blocks");
  const ir::Transpose swap{{1, 0}};
  Value* updates = node.add(swap, {node.reshape(columns, {batch * channels, positions->type().count()})});
  Value* sums = scattered(node, {ir::product(padded), batch * channels}, positions, updates, Function::kAdd);
  Value* image = node.reshape(node.add(swap, {sums}), joined({batch, channels}, padded));
  return node.add(crop, {image, node.scalar(0, image)});
}

}  // namespace

OperatorTable pooling_operators() {
  return {
      {"AveragePool", in_float32(average_pool)},
      {"Col2Im", in_float32(columns_to_image)},
      {"GlobalAveragePool", global_pool(ir::Reduction::kMean)},
      {"GlobalLpPool", in_float32(global_lp_pool)},
      {"GlobalMaxPool", global_pool(ir::Reduction::kMax)},
      {"LRN", in_float32(local_response_normalization)},
      {"LpNormalization", in_float32(lp_normalization)},
      {"LpPool", in_float32(lp_pool)},
      {"MaxPool", max_pool},
      {"MaxUnpool", max_unpool},
  };
}

}  // namespace tilefuse::frontend
