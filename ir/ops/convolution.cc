#include "ir/ops/convolution.h"

#include <fmt/format.h>

#include "ir/ops/elementwise.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

void check_each(const Axes& values, std::string_view name, size_t axes, int64_t most) {
  if (values.size() != axes || std::ranges::any_of(values, [](int64_t value) { return value < 1; })) {
    fail(ErrorKind::kInvalidModel, "its {} must be {} positive numbers, not {}", name, axes,
         format_list(values));
  }
  if (std::ranges::any_of(values, [&](int64_t value) { return value > most; }))
    fail(ErrorKind::kUnsupported, "its {} may be at most {}, not {}", name, most, format_list(values));
}

TensorView with_channels_last(const TensorView& view) { return view.transposed(channels_last(view.rank())); }

// The pixel of x that a tap joins to one of the result. Both start with the batch.
std::optional<Extents> source_of(const Conv& op, const Extents& pads, Extents pixel, const Extents& tap,
                                 const Extents& input_shape) {
  for (size_t axis = 0; axis < tap.size(); ++axis) {
    const int64_t stride = op.strides[axis];
    const int64_t shift = tap[axis] * op.dilations[axis] - pads[axis];
    int64_t& position = pixel[axis + 1];
    if (op.transposed && (position - shift) % stride != 0) return std::nullopt;
    position = op.transposed ? (position - shift) / stride : position * stride + shift;
    if (position < 0 || position >= input_shape[axis + 1]) return std::nullopt;
  }
  return pixel;
}

// Sums in `Wide`: double for floats, and uint64_t, which wraps, for integers. x and y have their channels
// last.
template <class Wide>
void convolve(const Conv& op, const Extents& pads, const TensorView& x, const TensorView& w,
              const TensorView& y) {
  const ElementType wide_type = std::is_integral_v<Wide> ? ElementType::kUint64 : ElementType::kFloat64;
  std::vector<Wide> values(x.count());
  std::vector<Wide> weights(w.count());
  std::vector<Wide> sums(w.shape[1]);
  const TensorView input = TensorView::dense(wide_type, x.shape, values.data());
  copy_elements(x, input);
  copy_elements(w, TensorView::dense(wide_type, w.shape, weights.data()));

  const int64_t depth = x.shape.back() / op.groups;
  const int64_t columns = w.shape[1] / op.groups;
  const auto add_tap = [&](const Wide* channels, const Wide* rows) {
    for (int64_t channel = 0; channel < x.shape.back(); ++channel) {
      const Wide factor = channels[channel];
      const Wide* row = rows + channel % depth * w.shape[1];
      const int64_t first = channel / depth * columns;
      for (int64_t column = first; column < first + columns; ++column) sums[column] += factor * row[column];
    }
  };
  const Extents window(op.window);
  const int64_t taps = depth == 0 ? 0 : window.product();
  for_each_index(y.shape.first(y.rank() - 1), [&](const Extents& pixel) {
    std::ranges::fill(sums, 0);
    for (int64_t tap = 0; tap < taps; ++tap) {
      if (const std::optional<Extents> source = source_of(op, pads, pixel, index_at(window, tap), x.shape))
        add_tap(&values[input.offset_of(*source)], &weights[tap * depth * w.shape[1]]);
    }
    copy_elements(TensorView::dense(wide_type, {w.shape[1]}, sums.data()), y.at(pixel));
  });
}

}  // namespace

Axes channels_last(size_t rank) {
  Axes order = all_axes(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

bool Conv::takes_input_in(const Encoding& encoding) {
  for (size_t axis = 0; axis < encoding.block.size(); ++axis) {
    if (encoding.block[axis] != Encoding::kWhole && (axis != 1 || encoding.block[axis] != 1)) return false;
  }
  return true;
}

void Conv::check_window(size_t axes) const {
  check_each(window, "window", axes, kMaxExtent);
  check_each(strides, "strides", axes, kMaxStride);
  check_each(dilations, "dilations", axes, kMaxExtent);
  if (groups < 1) fail(ErrorKind::kInvalidModel, "it has {} groups", groups);
}

Types Conv::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs_at_least(operand_count());
  if (!takes_input_in(a))
    fail(ErrorKind::kInvalidModel, "its input cannot have blocks of {}", format_list(a.block));
  const Type x{prologue.infer(std::array{a.infer(inference, left(inputs)).element}), inputs[0].shape};
  const Type w = b.infer(inference, right(inputs));
  if (x.element != w.element || x.element == ElementType::kBool || x.rank() < 3 || w.rank() != 2)
    fail(ErrorKind::kInvalidModel, "{} cannot be convolved with {}", x, w);
  const size_t axes = x.rank() - 2;
  check_window(axes);
  if (pads.size() != axes || lengths.size() != axes)
    fail(ErrorKind::kInvalidModel, "its pads or its lengths do not suit {}", x);

  const Size taps = product(shape_of(Extents(window)));
  inference.require_equal(floor_div(x.shape[1], groups) * groups, x.shape[1],
                          "the groups do not divide the input channels");
  inference.require_equal(floor_div(w.shape[1], groups) * groups, w.shape[1],
                          "the groups do not divide the output channels");
  inference.require_equal(floor_div(x.shape[1], groups) * taps, w.shape[0],
                          "the weight does not suit the input channels");
  Type result{w.element, {x.shape[0], w.shape[1]}};
  for (size_t axis = 0; axis < axes; ++axis) {
    inference.require_at_most(0, pads[axis], "a pad is negative");
    inference.require_at_most(pads[axis], kMaxExtent, "a pad is too long");
    inference.require_at_most(0, lengths[axis], "the input is too short for the window");
    result.shape.push_back(lengths[axis]);
  }
  return {infer_epilogue(inference, epilogue, result, inputs.subspan(operand_count()))};
}

void Conv::evaluate(const Evaluation& evaluation) const {
  if (evaluation.output().count() == 0) return;
  const Tensor w = b.values(right(evaluation.inputs));
  const Tensor x = Tensor::allocate(w.type, evaluation.inputs[0].shape);
  const Tensor input = a.values(left(evaluation.inputs));
  prologue.evaluate(std::array<TensorView, 1>{input}, x);

  Extents shape{x.shape[0], w.shape[1]};
  for (const Size& length : lengths) shape.push_back(length.evaluate(evaluation.symbols));
  const Tensor result = Tensor::allocate(w.type, shape);
  const auto sum = is_float(w.type) ? convolve<double> : convolve<uint64_t>;
  sum(*this, ir::evaluate(pads, evaluation.symbols), with_channels_last(x), w, with_channels_last(result));
  evaluate_epilogue(epilogue, result, evaluation.inputs.subspan(operand_count()), evaluation.output());
}

}  // namespace tilefuse::ir
