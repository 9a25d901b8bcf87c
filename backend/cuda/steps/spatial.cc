#include "backend/cuda/kernels/spatial.h"

#include <algorithm>
#include <ranges>

#include "backend/cuda/steps/packing.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/convolution.h"
#include "ir/ops/spatial.h"

namespace tilefuse::cuda {
namespace {

// A dense tensor of the shape [batch, channels, positions...], with its channels last in memory.
ir::TensorView image_at(std::byte* data, ElementType type, const ir::Extents& shape) {
  ir::TensorView image = ir::TensorView::dense(type, shape, data);
  int64_t stride = 1;
  for (const int64_t axis : ir::channels_last(shape.size()) | std::views::reverse)
    image.strides[axis] = std::exchange(stride, stride * shape[axis]);
  return image;
}

ir::TensorView scratch_image(Encoder& encoder, ElementType type, const ir::Extents& shape) {
  return image_at(encoder.scratch(ir::byte_count(type, shape)), type, shape);
}

bool is_image(const ir::TensorView& view) {
  return view.transposed(ir::channels_last(view.rank())).is_dense() &&
         reinterpret_cast<uintptr_t>(view.data) % kDnnAlignment == 0;
}

// Many of the library's engines need equal padding at both ends, so that is kept if it gives the same
// windows.
int64_t padding_after(const WindowAxis& axis) {
  const int64_t needed = axis.position(axis.windows - 1, axis.taps - 1) + 1 - axis.length;
  return axis.before >= needed && axis.before < needed + axis.stride ? axis.before
                                                                     : std::max<int64_t>(needed, 0);
}

// Gives false if the library has no engine for it.
bool convolve_with_cudnn(Encoder& encoder, const PlainConvolution& kernel, int64_t batch) {
  std::vector axes(kernel.axes, kernel.axes + kernel.rank);
  if (kernel.rank == 1) axes.insert(axes.begin(), {1, 1, 1, 1, 1, 0});
  DnnConvolution convolution;
  ir::Extents x{batch, kernel.channels};
  ir::Extents weights{kernel.filters, kernel.channels / kernel.groups};
  ir::Extents y{batch, kernel.filters};
  for (const WindowAxis& axis : axes) {
    const int64_t after = padding_after(axis);
    // The library cannot leave out windows that fit.
    if (axis.position(axis.windows, axis.taps - 1) < axis.length + after) return false;
    x.push_back(axis.length);
    weights.push_back(axis.taps);
    y.push_back(axis.windows);
    convolution.before.push_back(axis.before);
    convolution.after.push_back(after);
    convolution.strides.push_back(axis.stride);
    convolution.dilations.push_back(axis.dilation);
  }
  if (x.product() == 0) return false;
  const ElementType type = kernel.x.format.type;
  convolution.x = image_at(kernel.x.data, type, x);
  convolution.weights = image_at(kernel.weights.data, type, weights);
  convolution.y = image_at(kernel.output.data, type, y);
  const Dnn::Call call = encoder.context().dnn().prepare(
      convolution, encoder.stream(), [&](int64_t bytes) { return encoder.scratch(bytes); });
  if (call) encoder.add(call);
  return call != nullptr;
}

// The convolution's own input: decoded, after its prologue, and with its channels last.
ir::TensorView input_image(Encoder& encoder, const ir::Conv& op, std::span<const int64_t> positions,
                           ElementType type) {
  const ir::TensorView x = values_of(encoder, op.a, Weights(encoder, op.a, op.left(positions)).parts());
  if (op.prologue.empty() && is_image(x)) return x;
  const ir::TensorView image = scratch_image(encoder, type, x.shape);
  map(encoder, op.prologue, {&x, 1}, image);
  return image;
}

}  // namespace

void encode_conv(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::Conv>();
  const ir::Evaluation& tensors = encoder.tensors();
  const ir::TensorView& output = encoder.output();
  const ir::Axes positions = ir::all_axes(tensors.inputs.size());
  const ElementType type = op.product_type(tensors.inputs[1].type);
  const ir::TensorView x = input_image(encoder, op, positions, type);
  const Weights weights(encoder, op.b, op.right<int64_t>(positions));

  PlainConvolution kernel{.x = elements_of(x),
                          .weights = elements_of(weights.transposed_values(type)),
                          .channels = x.shape[1],
                          .filters = weights.columns(),
                          .groups = op.groups,
                          .rank = static_cast<int>(op.window.size()),
                          .taps = ir::Extents(op.window).product()};
  ir::Extents shape{x.shape[0], kernel.filters};
  for (int axis = 0; axis < kernel.rank; ++axis) {
    shape.push_back(op.lengths[axis].evaluate(tensors.symbols));
    kernel.axes[axis] = {x.shape[2 + axis], shape.back(),       op.window[axis],
                         op.strides[axis],  op.dilations[axis], op.pads[axis].evaluate(tensors.symbols)};
  }
  const bool is_in_place = output.type == type && output.shape == shape && is_image(output);
  const ir::TensorView y = is_in_place ? output : scratch_image(encoder, type, shape);
  kernel.count = y.count();
  kernel.output = elements_of(y);
  const bool has_engine = convolve_with_cudnn(encoder, kernel, shape[0]);
  log_choice(has_engine ? "cudnn_convolution" : "plain_convolution");
  if (!has_engine) encoder.launch(kernel);

  if (is_in_place && op.epilogue.empty()) return;
  Views inputs = encoder.inputs(op.operand_count());
  inputs.insert(inputs.begin(), y);
  map(encoder, op.epilogue, inputs, output);
}

void encode_pool(Encoder& encoder) {
  const auto& op = *encoder.step().op.as<ir::Pool>();
  const ir::TensorView input = encoder.input(0);
  const ir::TensorView& output = encoder.output();
  ir::TensorView windows{.shape = output.shape, .strides = ir::Extents::zeros(output.rank())};
  windows.strides[op.axis] = 1;
  Views views{output, with_axis(without_axis(input, op.axis), op.axis, output.shape[op.axis]), windows};
  merge_elements(views);
  const int64_t before = op.before.evaluate(encoder.tensors().symbols);
  const bool counts_padding = op.pooling == ir::Pooling::kPaddedMean;
  encoder.launch(PoolWindows{
      .count = output.count(),
      .columns = views[0].shape.back(),
      .axes = row_axes_of(views[0]),
      .output = access_of(views[0]),
      .input = access_of(views[1]),
      .windows = access_of(views[2]),
      .input_step = input.strides[op.axis],
      .axis = {input.shape[op.axis], output.shape[op.axis], op.taps, op.stride, op.dilation, before},
      .identity = static_cast<float>(op.monoid(input.type).identity.as_real()),
      .is_max = op.pooling == ir::Pooling::kMax,
      .is_mean = op.is_mean(),
      .counted_before = counts_padding ? before : 0,
      .counted_after = counts_padding ? op.after.evaluate(encoder.tensors().symbols) : 0});
}

}  // namespace tilefuse::cuda
