// Windows, Fourier transforms and mel filters. A transform is a product with a matrix of sines and cosines.
#include <numbers>

#include "frontend/operators/common/attention_heads.h"
#include "frontend/operators/common/quantized_blocks.h"
#include "frontend/operators/common/runtime_axes.h"
#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/views.h"
#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;
using enum ir::Function;

constexpr double kTurn = 2 * std::numbers::pi;
// The matrix grows with the square of this, and up to here float32 holds the product of two positions.
constexpr int64_t kLongestTransform = 4096;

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

struct Transform {
  Size length;
  bool is_inverse = false;
  bool is_one_sided = false;  // Of a real signal's spectrum, only the first half is given or taken.

  Size half() const { return floor_div(length, 2) + 1; }
  bool takes_half() const { return is_one_sided && is_inverse; }
  Size output_count() const { return is_one_sided && !is_inverse ? half() : length; }
};

// The angle between each input and each output in turns, from -1/2 to 1/2, as [inputs, 1, outputs, 1].
Value* angles(NodeView& node, const Transform& transform, const Size& inputs, ElementType type) {
  Value* length = size_as(node, transform.length, type);
  Value* steps = node.apply(kMul, {node.cast(positions(node, inputs, 3), type),
                                   node.cast(positions(node, transform.output_count(), 1), type)});
  // Whole turns are dropped while that is still exact.
  Value* whole = node.apply(kMul, {node.apply(kRound, {node.apply(kDiv, {steps, length})}), length});
  return node.apply(kDiv, {node.apply(kSub, {steps, whole}), length});
}

// Mirrors the angle to within a quarter turn of 0, which makes the sine of half a turn exactly 0.
Value* sine_of(NodeView& node, Value* turns) {
  const auto mirrored = [&](double twice_pivot) {
    return node.apply(kSub, {node.scalar(twice_pivot, turns), turns});
  };
  Value* near = node.apply(kMax, {node.apply(kMin, {turns, mirrored(0.5)}), mirrored(-0.5)});
  return node.apply(kSin, {with(node, kMul, near, kTurn)});
}

// In half a spectrum each bin stands for its mirror image too, unless it is its own.
Value* multiplicities(NodeView& node, const Size& bins, const Size& length) {
  Value* twice = with(node, kMul, positions(node, bins, 3), 2);
  Value* is_own_mirror = with(node, kEqual, with_size(node, kMod, twice, length), 0);
  return node.apply(kSelect, {is_own_mirror, node.scalar(1, twice), node.scalar(2, twice)});
}

// From [..., samples, parts] to [..., bins, parts]. A real number has one part, and a complex one two.
Value* fourier(NodeView& node, Value* x, const Transform& transform) {
  require_floats(x, "signal");
  const int64_t parts = require_constant(x->shape().back(), "last axis");
  if (parts < 1 || parts > 2 || (transform.is_one_sided && parts != (transform.is_inverse ? 2 : 1)))
    fail(ErrorKind::kInvalidModel, "its signal's last axis may not have size {}", parts);
  if (ir::always_at_most(kLongestTransform + 1, transform.length))
    fail(ErrorKind::kUnsupported, "a transform of over {} points is not supported", kLongestTransform);
  node.require_at_most(transform.length, kLongestTransform,
                       fmt::format("a transform of over {} points is not supported", kLongestTransform));
  node.require_at_most(1, transform.length, "the transform has no points");

  // Zeros that would pad the signal add nothing.
  const int64_t axis = std::ssize(x->shape()) - 2;
  const Size used = min(x->shape()[axis], transform.takes_half() ? transform.half() : transform.length);
  x = node.add(ir::Slice{axis, 0, used}, {x});

  Value* angle = angles(node, transform, used, x->element());
  Value* cosine = sine_of(node, with(node, kAdd, angle, 0.25));
  Value* sine = with(node, kMul, sine_of(node, angle), transform.is_inverse ? 1 : -1);
  const auto row = [&](Value* to_real, Value* to_imaginary) {
    return transform.takes_half() ? to_real : node.add(ir::Concat{3}, {to_real, to_imaginary});
  };
  Value* matrix = row(cosine, sine);
  if (parts == 2) matrix = node.add(ir::Concat{1}, {matrix, row(node.apply(kNeg, {sine}), cosine)});
  if (transform.takes_half())
    matrix =
        node.apply(kMul, {matrix, node.cast(multiplicities(node, used, transform.length), x->element())});

  Shape shape(x->shape().begin(), x->shape().begin() + axis);
  Value* rows = node.reshape(x, {ir::product(shape), used * parts});
  const std::span results = std::span(matrix->shape()).last(2);
  shape.insert(shape.end(), results.begin(), results.end());
  Value* product = node.add(ir::MatMul{}, {rows, node.reshape(matrix, {used * parts, ir::product(results)})});
  if (transform.is_inverse)
    product = node.apply(kDiv, {product, size_as(node, transform.length, x->element())});
  return node.reshape(product, shape);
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

  Transform transform{around[1], node.flag("inverse"), node.flag("onesided")};
  if (transform.takes_half()) transform.length = max(2 * (around[1] - 1), 0);
  if (Value* length = node.optional_input(1)) transform.length = extent_in(node, length, "length");
  Value* rows = swap_axes(node, node.reshape(x, {around[0], around[1], around[2], x->shape().back()}), 1, 2);
  Value* result = swap_axes(node, fourier(node, rows, transform), 1, 2);

  Shape shape;
  for (size_t i = 0; i <= last; ++i)
    shape.push_back(choose(flags[i], transform.output_count(), x->shape()[i]));
  shape.push_back(result->shape().back());
  return node.reshape(result, shape);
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

  const Size count = max(floor_div(samples - length, max(step, 1)) + 1, 0);
  Value* places =
      node.apply(kAdd, {with_size(node, kMul, positions(node, count, 1), step), positions(node, length)});
  Value* frames = node.add(ir::Gather{1}, {signal, places});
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
