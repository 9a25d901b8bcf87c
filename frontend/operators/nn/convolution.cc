// Convolutions, and the batch norm that usually follows one.
#include "ir/ops/convolution.h"

#include <fmt/format.h>

#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/common/window_attributes.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/interpolate.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Size;
using ir::Value;
using enum ElementType;
using enum ir::Function;

// All of the op but its pads and lengths.
ir::Conv window_of(NodeView& node, const Value* x, const Value* w) {
  if (x->rank() < 3 || w->rank() != x->rank())
    fail(ErrorKind::kInvalidModel, "{} cannot be convolved with {}", x->type(), w->type());
  const size_t axes = x->rank() - 2;
  const std::optional<ir::Axes> declared = node.has_attribute("kernel_shape")
                                               ? std::optional(numbers(node, "kernel_shape", axes, 0))
                                               : std::nullopt;
  ir::Conv op{.strides = numbers(node, "strides", axes, 1),
              .dilations = numbers(node, "dilations", axes, 1),
              .groups = node.integer("group", 1)};
  for (size_t axis = 0; axis < axes; ++axis) {
    const Size& extent = w->shape()[axis + 2];
    op.window.push_back(declared ? (*declared)[axis] : require_constant(extent, "window's size"));
    node.require_equal(op.window.back(), extent, "kernel_shape differs from the weight's");
  }
  op.check_window(axes);
  return op;
}

int64_t reach(const ir::Conv& op, size_t axis) { return (op.window[axis] - 1) * op.dilations[axis] + 1; }

// A weight as the op takes it. Its channel axes go behind those of the window, in the given order, and the
// first of them joins the taps in the rows.
Value* taps_first(NodeView& node, Value* w, const ir::Axes& channel_axes, const Size& columns) {
  ir::Axes order = ir::all_axes(w->rank());
  order.erase(order.begin(), order.begin() + std::ssize(channel_axes));
  order.insert(order.end(), channel_axes.begin(), channel_axes.end());
  Value* moved = node.add(ir::Transpose{order}, {w});
  const size_t row_axes = w->rank() - channel_axes.size() + 1;
  return node.reshape(moved, {ir::product(std::span(moved->shape()).first(row_axes)), columns});
}

ir::Conv convolution_of(NodeView& node, const Value* x, const Value* w) {
  ir::Conv op = window_of(node, x, w);
  const size_t axes = op.window.size();
  const Pads pads(node, axes);
  for (size_t axis = 0; axis < axes; ++axis) {
    const Size slack = x->shape()[axis + 2] - reach(op, axis);
    const int64_t stride = op.strides[axis];
    if (pads.is_same()) {
      op.lengths.push_back(ceil_div(x->shape()[axis + 2], stride));
      op.pads.push_back(pads.leading_share((op.lengths.back() - 1) * stride - slack));
    } else {
      op.lengths.push_back(floor_div(slack + pads.before(axis) + pads.after(axis), stride) + 1);
      op.pads.emplace_back(pads.before(axis));
    }
  }
  return op;
}

Value* convolve(NodeView& node, Value* x, Value* w) {
  const ir::Conv op = convolution_of(node, x, w);
  return node.add(op, {x, taps_first(node, w, {1, 0}, w->shape()[0])});
}

// A transposed convolution's output_shape, which may begin with the batch and the channels.
std::optional<ir::Axes> wanted_lengths(NodeView& node, const ir::Shape& leading, size_t axes) {
  std::optional<ir::Axes> sizes = node.optional_attribute<ir::Axes>("output_shape");
  if (!sizes) return sizes;
  const auto is_valid = [](int64_t size) { return size >= 0 && size <= INT32_MAX; };
  if ((sizes->size() != axes && sizes->size() != leading.size() + axes) ||
      !std::ranges::all_of(*sizes, is_valid))
    fail(ErrorKind::kInvalidModel, "{} is no output_shape for {} spatial axes", format_list(*sizes), axes);
  for (size_t i = 0; sizes->size() > axes; ++i, sizes->erase(sizes->begin()))
    node.require_equal(sizes->front(), leading[i], "its output_shape has another batch or other channels");
  return sizes;
}

Value* convolve_transposed(NodeView& node, Value* x, Value* w) {
  ir::Conv op = window_of(node, x, w);
  op.transposed = true;
  const size_t axes = op.window.size();
  const Pads pads(node, axes);
  const ir::Axes extra = numbers(node, "output_padding", axes, 0);
  const std::optional<ir::Axes> wanted =
      wanted_lengths(node, {x->shape()[0], w->shape()[1] * op.groups}, axes);
  for (size_t axis = 0; axis < axes; ++axis) {
    const Size& length = x->shape()[axis + 2];
    const int64_t stride = op.strides[axis];
    if (extra[axis] >= std::max(stride, op.dilations[axis]))
      fail(ErrorKind::kInvalidModel, "its output_padding must be less than its stride or its dilation");
    const Size full = (length - 1) * stride + reach(op, axis) + extra[axis];
    if (wanted || pads.is_same()) {
      op.lengths.push_back(wanted ? (*wanted)[axis] : length * stride);
      op.pads.push_back(pads.leading_share(full - op.lengths.back()));
    } else {
      op.lengths.push_back(full - pads.before(axis) - pads.after(axis));
      op.pads.emplace_back(pads.before(axis));
    }
  }

  // The weight is [groups * input channels of a group, output channels of a group, window...].
  node.require_equal(w->shape()[0], x->shape()[1], "the weight does not suit the input channels");
  ir::Shape by_group = w->shape();
  by_group[0] = floor_div(by_group[0], op.groups);
  node.require_equal(by_group[0] * op.groups, w->shape()[0], "the groups do not divide the input channels");
  by_group.insert(by_group.begin(), op.groups);
  return node.add(op, {x, taps_first(node, node.reshape(w, by_group), {1, 0, 2}, by_group[2] * op.groups)});
}

// A vector with an element for each position along `axis` of `whole`, made to broadcast along the later axes.
Value* along_axis(NodeView& node, Value* vector, std::string_view role, const Value* whole, size_t axis) {
  require_shape(node, vector, role, {whole->shape()[axis]});
  ir::Shape shape(whole->rank() - axis, 1);
  shape[0] = whole->shape()[axis];
  return node.reshape(vector, shape);
}

Value* plus_bias(NodeView& node, Value* y, Value* bias) {
  return bias ? node.apply(kAdd, {y, along_axis(node, bias, "bias", y, 1)}) : y;
}

Value* float_input(NodeView& node, size_t position, std::string_view role) {
  require_type(node.input(position), role, {kFloat16, kBfloat16, kFloat32, kFloat64});
  return node.input(position);
}

Results conv(NodeView& node) {
  return plus_bias(node, convolve(node, float_input(node, 0, "input"), node.input(1)),
                   node.optional_input(2));
}

Results conv_transpose(NodeView& node) {
  return plus_bias(node, convolve_transposed(node, float_input(node, 0, "input"), node.input(1)),
                   node.optional_input(2));
}

// Where the taps of each window lie, as [taps, spatial axes, windows].
Value* tap_positions(NodeView& node, const ir::Conv& op, ElementType type) {
  const int64_t axes = std::ssize(op.window);
  const ir::Shape window(op.window.begin(), op.window.end());
  const ir::Shape shape = joined(joined(window, {1}), op.lengths);
  const auto steps = [&](int64_t axis, int64_t step) {
    Value* counts = node.cast(positions(node, shape[axis], 2 * axes - axis), type);
    return with(node, kMul, counts, static_cast<double>(step));
  };
  ir::Values coordinates;
  for (int64_t axis = 0; axis < axes; ++axis) {
    Value* starts =
        node.apply(kSub, {steps(axes + 1 + axis, op.strides[axis]), size_as(node, op.pads[axis], type)});
    Value* taps = node.apply(kAdd, {starts, steps(axis, op.dilations[axis])});
    coordinates.push_back(node.add(ir::Broadcast{shape}, {taps}));
  }
  return node.reshape(node.add(ir::Concat{axes}, coordinates),
                      {ir::product(window), axes, ir::product(op.lengths)});
}

// Reads the channels at each tap, once its offset has moved it, and multiplies those samples by the weight.
Results deform_conv(NodeView& node) {
  Value* x = float_input(node, 0, "input");
  Value* w = node.input(1);
  const ir::Conv op = convolution_of(node, x, w);
  Value* matrix = taps_first(node, w, {1, 0}, w->shape()[0]);
  node.check(op, {x, matrix});
  const int64_t axes = std::ssize(op.window);
  const int64_t parts = extent_attribute(node, "offset_group", 1);
  const Size batch = x->shape()[0];
  const Size windows = ir::product(op.lengths);
  const Size taps = ir::product(ir::Shape(op.window.begin(), op.window.end()));
  const auto by_tap = [&](Value* numbers, std::string_view role, int64_t count) {
    require_shape(node, numbers, role, joined({batch, parts * taps * count}, op.lengths));
    return node.reshape(numbers, {batch, parts, taps, count, windows});
  };
  // The coordinates stay apart in memory, since a copy with so short a last axis would be slow.
  const ir::Shape each_point{batch, windows * taps, parts};
  const auto by_point = [&](Value* numbers) {
    numbers = node.add(ir::Transpose{{3, 0, 4, 2, 1}}, {numbers});
    return node.add(ir::Transpose{{1, 2, 3, 0}},
                    {node.reshape(numbers, joined({numbers->shape()[0]}, each_point))});
  };
  Value* points =
      node.apply(kAdd, {by_tap(node.input(2), "offset", axes), tap_positions(node, op, x->element())});
  Value* mask = node.optional_input(4);
  mask = mask ? node.reshape(by_point(by_tap(mask, "mask", 1)), each_point)
              : node.add(ir::Broadcast{each_point}, {node.scalar(1, x)});
  Value* samples = node.add(ir::Interpolate{}, {x, by_point(points), mask});

  // As one matrix for each group, with a row for each window.
  const Size members = w->shape()[1];
  const Size results = floor_div(w->shape()[0], op.groups);
  samples = node.reshape(samples, {batch * windows, taps, op.groups, members});
  samples = node.reshape(node.add(ir::Transpose{{2, 0, 1, 3}}, {samples}),
                         {op.groups, batch * windows, taps * members});
  matrix = swap_axes(node, node.reshape(matrix, {taps * members, op.groups, results}), 0, 1);
  Value* y = node.reshape(node.add(ir::MatMul{}, {samples, matrix}), {op.groups, batch, windows, results});
  y = node.reshape(node.add(ir::Transpose{{1, 0, 3, 2}}, {y}), joined({batch, w->shape()[0]}, op.lengths));
  return plus_bias(node, y, node.optional_input(3));
}

Value* as_scalar(NodeView& node, Value* parameter, std::string_view role) {
  node.require_equal(parameter->type().count(), 1, fmt::format("its {} is not one number", role));
  return node.reshape(parameter, {});
}

// A weight's scale or zero point: one in all, or one for each output channel, which is `axis` of `whole`.
Value* by_output_channel(NodeView& node, Value* parameter, std::string_view role, const Value* whole,
                         size_t axis) {
  return parameter->type().count() == 1 ? node.reshape(parameter, {})
                                        : along_axis(node, parameter, role, whole, axis);
}

// (x - x_zero) convolved with (w - w_zero), in int32.
Value* convolve_codes(NodeView& node, Value* x, Value* x_zero, Value* w, Value* w_zero) {
  const auto centred = [&](Value* codes, Value* zero_point) {
    require_type(codes, "operand", {kInt8, kUint8});
    if (zero_point) require_type(zero_point, "zero point", {codes->element()});
    Value* one = node.constant(ir::Tensor::scalar(kInt32, ir::Scalar::integer(1)));
    return dequantize(node, {codes, one, zero_point}, ir::Axes(codes->rank(), kBroadcast), kInt32);
  };
  if (w->rank() == 0) fail(ErrorKind::kInvalidModel, "its weight is a scalar");
  Value* input = centred(x, x_zero ? as_scalar(node, x_zero, "input's zero point") : nullptr);
  return convolve(node, input,
                  centred(w, w_zero ? by_output_channel(node, w_zero, "zero point", w, 0) : nullptr));
}

Results conv_integer(NodeView& node) {
  return convolve_codes(node, node.input(0), node.optional_input(2), node.input(1), node.optional_input(3));
}

Results qlinear_conv(NodeView& node) {
  for (const size_t scale : {1, 4, 6}) require_type(node.input(scale), "scale", {kFloat32});
  require_type(node.input(7), "result", {kInt8, kUint8});
  Value* sums = convolve_codes(node, node.input(0), node.input(2), node.input(3), node.input(5));
  Value* bias = node.optional_input(8);
  if (bias) require_type(bias, "bias", {kInt32});
  sums = plus_bias(node, node.cast(sums, kFloat32), bias ? node.cast(bias, kFloat32) : nullptr);
  Value* x_scale = as_scalar(node, node.input(1), "input's scale");
  Value* both = node.apply(kMul, {x_scale, by_output_channel(node, node.input(4), "scale", sums, 1)});
  Value* factor = node.apply(kDiv, {both, as_scalar(node, node.input(6), "result's scale")});
  Value* zero_point = as_scalar(node, node.input(7), "result's zero point");
  return round_to_codes(node, node.apply(kMul, {sums, factor}), zero_point, zero_point->element());
}

// Until opset 14, a node trains if it has outputs for the statistics.
bool is_training(NodeView& node) {
  if (node.opset() >= 14) return node.flag("training_mode");
  return node.opset() < 7 ? !node.flag("is_test") : node.has_optional_outputs();
}

Results batch_normalization(NodeView& node) {
  Value* input = float_input(node, 0, "input");
  if (input->rank() == 0) fail(ErrorKind::kInvalidModel, "its input is a scalar");
  const ElementType work = input->element() == kFloat64 ? kFloat64 : kFloat32;
  Value* x = node.cast(input->rank() == 1 ? node.reshape(input, {input->shape()[0], 1}) : input, work);

  // Statistics are kept for each channel or, if the node is not spatial, for each element of a sample.
  const bool is_spatial = node.opset() >= 9 || node.flag("spatial", true);
  const ir::Shape stored(x->shape().begin() + 1, is_spatial ? x->shape().begin() + 2 : x->shape().end());
  ir::Shape aligned = stored;
  aligned.resize(x->rank() - 1, 1);
  const auto parameter = [&](size_t position, std::string_view role) {
    require_shape(node, float_input(node, position, role), role, stored);
    return node.reshape(node.cast(node.input(position), work), aligned);
  };
  Value* scale = parameter(1, "scale");
  Value* bias = parameter(2, "bias");
  Value* mean = parameter(3, "mean");
  Value* variance = parameter(4, "variance");
  Value* epsilon = node.scalar(node.real("epsilon", 1e-5F), x);
  const float momentum = node.real("momentum", 0.9F);

  const auto factor_for = [&](Value* spread) {
    return node.apply(kDiv, {scale, node.apply(kSqrt, {node.apply(kAdd, {spread, epsilon})})});
  };
  const auto finish = [&](Value* values, Value* factor, Value* shift) {
    Value* y = node.cast(node.apply(kAdd, {node.apply(kMul, {values, factor}), shift}), input->element());
    return input->rank() == 1 ? node.reshape(y, input->shape()) : y;
  };
  if (!is_training(node)) {
    Value* factor = factor_for(variance);
    return finish(x, factor, node.apply(kSub, {bias, node.apply(kMul, {mean, factor})}));
  }

  ir::Reduce average{ir::Reduction::kMean, ir::all_axes(x->rank())};
  average.axes.erase(average.axes.begin() + 1, average.axes.begin() + 1 + std::ssize(stored));
  Value* batch_mean = node.add(average, {x});
  Value* centred = node.apply(kSub, {x, batch_mean});
  Value* batch_variance = node.add(average, {node.apply(kMul, {centred, centred})});
  const auto updated = [&](Value* running, Value* current, size_t position) {
    Value* kept = node.apply(kMul, {running, node.scalar(momentum, x)});
    Value* added = node.apply(kMul, {current, node.scalar(1 - double{momentum}, x)});
    return node.cast(node.reshape(node.apply(kAdd, {kept, added}), stored), node.input(position)->element());
  };
  return ir::Values{finish(centred, factor_for(batch_variance), bias), updated(mean, batch_mean, 3),
                    updated(variance, batch_variance, 4)};
}

}  // namespace

OperatorTable convolution_operators() {
  return {
      {"BatchNormalization", batch_normalization},
      {"Conv", conv},
      {"ConvInteger", conv_integer},
      {"ConvTranspose", conv_transpose},
      {"DeformConv", in_float32(deform_conv)},
      {"QLinearConv", qlinear_conv},
  };
}

}  // namespace tilefuse::frontend
