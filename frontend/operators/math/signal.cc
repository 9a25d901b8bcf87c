// Windows, Fourier transforms and mel filters.
#include <numbers>

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/runtime_axes.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/fourier.h"
#include "ir/ops/indexing.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;
using enum ir::Function;

constexpr double kTurn = 2 * std::numbers::pi;
// Up to here a product with the transform's matrix is faster than the FFT.
constexpr int64_t kLongestMatrix = 64;

Size extent_in(NodeView& node, Value* scalar, std::string_view role) {
  return node.extents_in(node.reshape(require_integers(node, scalar, role), {}), role).front();
}

Value* as_output_type(NodeView& node, Value* x) {
  return node.cast(x, type_attribute(node, "output_datatype").value_or(ElementType::kFloat32));
}

// c0 + c1 cos(a) + c2 cos(2a), where a makes one turn over the window.
OperatorImporter cosine_window(double c0, double c1, double c2) {
  return [=](NodeView& node) {
    const Size size = extent_in(node, node.input(0), "size");
    Value* steps = with(node, kMul, node.cast(positions(node, size), ElementType::kFloat64), kTurn);
    Value* angle = node.apply(
        kDiv, {steps, size_as(node, node.flag("periodic", true) ? size : size - 1, ElementType::kFloat64)});
    const auto wave = [&](int multiple, double weight) {
      return with(node, kMul, node.apply(kCos, {with(node, kMul, angle, multiple)}), weight);
    };
    return as_output_type(node, with(node, kAdd, node.apply(kAdd, {wave(1, c1), wave(2, c2)}), c0));
  };
}

// The transform's matrix, as [samples * parts, bins, parts]: what it makes of each unit vector.
Value* matrix_of(NodeView& node, const ir::Fourier& op, ElementType type, int64_t samples, int64_t parts) {
  const ir::Tensor units = ir::Tensor::allocate(type, {samples * parts, samples, parts});
  ir::for_each_index(units.shape, [&](const ir::Extents& index) {
    units.set(index, ir::Scalar::integer(index[0] == index[1] * parts + index[2] ? 1 : 0));
  });
  return node.add(op, {node.constant(units)});
}

Value* fourier(NodeView& node, Value* x, const ir::Fourier& op) {
  const int64_t axis = std::ssize(x->shape()) - 2;
  const Size samples = min(x->shape()[axis], op.input_count());
  const Size parts = x->shape().back();
  if (x->element() != ElementType::kFloat32 || !are_constant(std::array{op.length, samples, parts}) ||
      op.length.constant_term() > kLongestMatrix) {
    return node.add(op, {x});
  }
  node.check(op, {x});
  Value* matrix = matrix_of(node, op, x->element(), samples.constant_term(), parts.constant_term());
  const Shape batch(x->shape().begin(), x->shape().begin() + axis);
  const Shape results(matrix->shape().begin() + 1, matrix->shape().end());
  Value* rows =
      node.reshape(node.add(ir::Slice{axis, 0, samples}, {x}), {ir::product(batch), samples * parts});
  Value* product =
      node.add(ir::MatMul{}, {rows, node.reshape(matrix, {samples * parts, ir::product(results)})});
  return node.reshape(product, joined(batch, results));
}

Results dft(NodeView& node) {
  Value* x = node.input(0);
  const auto last = static_cast<size_t>(resolve_axis(-2, x->rank()));
  Value* given_axis = node.opset() >= 20 ? node.optional_input(2) : nullptr;
  const Size axis = given_axis           ? node.size_in(given_axis, "axis")
                    : node.opset() >= 20 ? -2
                                         : node.integer("axis", 1);
  const Shape flags = axis_flags(node, {axis}, x->rank());
  node.require_equal(flags.back(), 0, "its axis is that of the real and imaginary parts");
  const Shape around = around_axis(node, {x->shape().begin(), x->shape().end() - 1}, axis + is_less(axis, 0));

  ir::Fourier transform{around[1], node.flag("inverse"), node.flag("onesided")};
  if (transform.gives_reals()) transform.length = max(2 * (around[1] - 1), 0);
  if (Value* length = node.optional_input(1)) transform.length = extent_in(node, length, "length");
  Value* rows = swap_axes(node, node.reshape(x, {around[0], around[1], around[2], x->shape().back()}), 1, 2);
  Value* result = swap_axes(node, fourier(node, rows, transform), 1, 2);

  Shape shape;
  for (size_t i = 0; i <= last; ++i)
    shape.push_back(choose(flags[i], transform.output_count(), x->shape()[i]));
  shape.push_back(result->shape().back());
  return node.reshape(result, shape);
}

// As [batch, frames, length, parts]. Frames that overlap are gathered in blocks of one step, which takes far
// fewer indices than single samples do.
Value* frames_of(NodeView& node, Value* signal, const Size& length, const Size& step) {
  const Size batch = signal->shape()[0];
  const Size samples = signal->shape()[1];
  const Size parts = signal->shape()[2];
  const Size count = max(floor_div(samples - length, max(step, 1)) + 1, 0);
  const Size block = max(choose(is_less(length, step), 1, step), 1);
  const Size blocks_in_frame = floor_div(length + block - 1, block);
  const Size blocks = floor_div(samples + block - 1, block);
  const ir::Pad to_blocks{ir::Padding::kConstant, {0, 0, 0}, {0, blocks * block - samples, 0}};
  Value* table =
      node.reshape(node.add(to_blocks, {signal, node.scalar(0, signal)}), {batch, blocks, block, parts});
  Value* firsts = with_size(node, kMul, positions(node, count, 1), floor_div(step, block));
  Value* frames =
      node.add(ir::Gather{1}, {table, node.apply(kAdd, {firsts, positions(node, blocks_in_frame)})});
  return node.add(ir::Slice{2, 0, length},
                  {node.reshape(frames, {batch, count, blocks_in_frame * block, parts})});
}

Results stft(NodeView& node) {
  Value* signal = node.input(0);
  if (signal->rank() == 2) signal = unsqueeze(node, signal, 2);  // As PyTorch exports a real one.
  require_rank(signal, "signal", 3);
  const Size samples = signal->shape()[1];
  const Size step = extent_in(node, node.input(1), "step");
  Value* window = node.optional_input(2);
  Value* given = node.optional_input(3);
  const Size length = given    ? extent_in(node, given, "frame length")
                      : window ? window->type().count()
                               : samples;
  node.require_at_most(1, step, "its step is 0");
  node.require_at_most(length, samples, "a frame is longer than the signal");

  Value* frames = frames_of(node, signal, length, step);
  if (window) {
    require_shape(node, window, "window", {length});
    frames = node.apply(kMul, {frames, node.reshape(window, {length, 1})});
  }
  return fourier(node, frames, {length, false, node.flag("onesided", true)});
}

// Triangles between whole bins, which are evenly spaced in log(700 + hertz).
Results mel_weights(NodeView& node) {
  const Size filters = extent_in(node, node.input(0), "number of bins");
  const Size length = extent_in(node, node.input(1), "length");
  const auto number = [&](size_t position) {
    return node.cast(node.reshape(node.input(position), {}), ElementType::kFloat64);
  };
  Value* low = with(node, kAdd, number(3), 700);
  Value* ratio = node.apply(kDiv, {with(node, kAdd, number(4), 700), low});
  Value* share = node.apply(kDiv, {node.cast(positions(node, filters + 2), ElementType::kFloat64),
                                   size_as(node, filters + 2, ElementType::kFloat64)});
  Value* hertz = with(node, kSub, node.apply(kMul, {low, node.apply(kPow, {ratio, share})}), 700);
  Value* edges = node.apply(
      kFloor, {node.apply(kDiv, {node.apply(kMul, {hertz, size_as(node, length + 1, ElementType::kFloat64)}),
                                 number(2)})});

  Value* bin = node.cast(positions(node, floor_div(length, 2) + 1, 1), ElementType::kFloat64);
  const auto edge = [&](int64_t which) { return node.add(ir::Slice{0, which, filters}, {edges}); };
  Value* peak = edge(1);
  Value* foot = node.apply(kSelect, {node.apply(kLess, {bin, peak}), edge(0), edge(2)});
  Value* width = node.apply(kAbs, {node.apply(kSub, {foot, peak})});
  Value* distance = node.apply(kAbs, {node.apply(kSub, {bin, peak})});
  Value* fall = node.apply(kDiv, {distance, with(node, kMax, width, 1)});
  return as_output_type(node, with(node, kMax, node.apply(kSub, {node.scalar(1, fall), fall}), 0));
}

}  // namespace

OperatorTable signal_operators() {
  return {
      {"BlackmanWindow", cosine_window(0.42, -0.5, 0.08)},
      {"DFT", in_float32(dft)},
      {"HammingWindow", cosine_window(25.0 / 46, -21.0 / 46, 0)},
      {"HannWindow", cosine_window(0.5, -0.5, 0)},
      {"MelWeightMatrix", mel_weights},
      {"STFT", in_float32(stft)},
  };
}

}  // namespace tilefuse::frontend
