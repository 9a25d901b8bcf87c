#include "ir/ops/spatial.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace tilefuse::ir {
namespace {

constexpr std::array<std::string_view, 5> kPoolingNames{"max", "argmax", "sum", "mean", "padded_mean"};
constexpr std::array<std::string_view, 7> kFilterNames{
    "floor", "ceil", "round_half_down", "round_half_up", "ceil_if_shrinking", "linear", "cubic"};
constexpr std::array<std::string_view, 7> kAlignmentNames{"half_pixel",
                                                          "half_pixel_symmetric",
                                                          "half_pixel_unless_single",
                                                          "half_pixel_of_output",
                                                          "corners",
                                                          "origin",
                                                          "region"};
constexpr std::array<std::string_view, 4> kPaddingNames{"constant", "edge", "reflect", "wrap"};

template <class Enum>
void parse_among(std::span<const std::string_view> names, std::string_view name, Enum& value) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) refuse_attribute(name);
  value = static_cast<Enum>(found - names.begin());
}

// How far a Resize's extent may lie below and above its count.
constexpr double kExtentBelow = 0.5;
constexpr double kExtentAbove = 1;

// By how much the filter is widened.
double stretch_of(const Resize& op, double length, double extent) {
  return op.antialias ? std::max(length / extent, 1.0) : 1;
}

// The distance at which an interpolating filter ends.
double radius_of(Filter filter) { return filter == Filter::kCubic ? 2 : 1; }

int64_t modulo(int64_t value, int64_t period) { return (value % period + period) % period; }

}  // namespace

std::string_view format_as(Pooling pooling) { return kPoolingNames[static_cast<size_t>(pooling)]; }
std::string_view format_as(Filter filter) { return kFilterNames[static_cast<size_t>(filter)]; }
std::string_view format_as(Alignment alignment) { return kAlignmentNames[static_cast<size_t>(alignment)]; }
std::string_view format_as(Padding padding) { return kPaddingNames[static_cast<size_t>(padding)]; }

void parse(std::string_view name, Pooling& pooling) { parse_among(kPoolingNames, name, pooling); }
void parse(std::string_view name, Filter& filter) { parse_among(kFilterNames, name, filter); }
void parse(std::string_view name, Alignment& alignment) { parse_among(kAlignmentNames, name, alignment); }
void parse(std::string_view name, Padding& padding) { parse_among(kPaddingNames, name, padding); }

Interval steps_within(int64_t length, int64_t start, int64_t step, int64_t count) {
  const auto steps_below = [&](int64_t limit) {
    return std::min(ceil_div(std::max<int64_t>(limit - start, 0), step), count);
  };
  return {steps_below(0), steps_below(length)};
}

Types Pool::infer(Inference& inference) const {
  Type output = inference.only_input();
  check_axis(axis, output);
  if (std::min({taps, stride, dilation}) < 1 || std::max({taps, stride, dilation}) > kLargestStep) {
    fail(ErrorKind::kInvalidModel,
         "a window cannot have size {}, stride {} and dilation {}; each must be from 1 to {}", taps, stride,
         dilation, kLargestStep);
  }
  if (!is_float(output.element) && pooling != Pooling::kMax && pooling != Pooling::kArgMax)
    fail(ErrorKind::kInvalidModel, "it needs floats, not {}", output);
  for (const Size& padding : {before, after}) {
    inference.require_at_most(0, padding, "a pad is negative");
    inference.require_at_most(padding, kMaxTensorBytes, "a pad is too large");
  }
  inference.require_at_most(0, count, "the window is larger than the padded input");
  inference.require_at_most((count - 1) * stride, before + output.shape[axis] + after,
                            "a window starts beyond the padding");
  output.shape[axis] = count;
  if (pooling == Pooling::kArgMax) output.element = ElementType::kInt64;
  return {output};
}

void Pool::evaluate(const Evaluation& evaluation) const {
  const TensorView& input = evaluation.inputs[0];
  const Windows windows(*this, evaluation);
  const auto [combine, identity] = monoid(input.type);
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    const int64_t window = index[axis];
    const Interval inside = windows.taps(window);
    Extents source = index;
    Scalar result = identity;
    int64_t last_rise = inside.size() > 0 ? windows.position(window, inside.begin) : 0;
    for (int64_t tap = inside.begin; tap < inside.end; ++tap) {
      source[axis] = windows.position(window, tap);
      const Scalar earlier = std::exchange(result, ir::apply(combine, {result, input.get(source)}));
      if (pooling == Pooling::kArgMax && !std::isnan(earlier.as_real()) &&
          ir::apply(Function::kEqual, {earlier, result}).as_integer() == 0)
        last_rise = source[axis];
    }
    if (is_mean()) result = Scalar::real(result.as_real() / static_cast<double>(windows.divisor(window)));
    evaluation.output().set(index, pooling == Pooling::kArgMax ? Scalar::integer(last_rise) : result);
  });
}

Windows::Windows(const Pool& op, const Evaluation& evaluation)
    : op_(&op),
      before_(op.before.evaluate(evaluation.symbols)),
      length_(evaluation.inputs[0].shape[op.axis]),
      after_(op.after.evaluate(evaluation.symbols)) {}

Interval Windows::taps(int64_t window) const {
  return steps_within(length_, position(window, 0), op_->dilation, op_->taps);
}

int64_t Windows::divisor(int64_t window) const {
  const Interval counted =
      op_->pooling == Pooling::kPaddedMean
          ? steps_within(before_ + length_ + after_, window * op_->stride, op_->dilation, op_->taps)
          : taps(window);
  return std::max<int64_t>(counted.size(), 1);
}

Types Resize::infer(Inference& inference) const {
  const std::span<const Type> inputs =
      inference.inputs((alignment == Alignment::kRegion ? kEnd : kExtent) + 1);
  Type output = inputs[kData];
  check_axis(axis, output);
  if (interpolates() && !is_float(output.element))
    fail(ErrorKind::kInvalidModel, "it interpolates floats, not {}", output);
  for (const Type& number : inputs.subspan(kExtent)) {
    if (number != Type{ElementType::kFloat64, {}})
      fail(ErrorKind::kInvalidModel, "{} is not a float64 scalar", number);
  }
  inference.require_at_most(min(count, 1), output.shape[axis], "an empty axis cannot be enlarged");
  output.shape[axis] = count;
  return {output};
}

void Resize::evaluate(const Evaluation& evaluation) const {
  const TensorView& input = evaluation.inputs[kData];
  const TensorView& output = evaluation.output();
  if (output.count() == 0) return;
  const Sampler sampler(*this, evaluation);
  std::vector<double> weights(Sampler::most_taps(*this, evaluation));
  for (int64_t sample = 0; sample < output.shape[axis]; ++sample) {
    const Interval taps = sampler.taps(sample, weights.data());
    const auto value_at = [&](Extents index) {
      if (taps.size() == 0) return Scalar::real(fill);
      index[axis] = taps.begin;
      if (!interpolates()) return input.get(index);
      double sum = 0;
      for (; index[axis] < taps.end; ++index[axis])
        sum += weights[index[axis] - taps.begin] * input.get(index).as_real();
      return Scalar::real(sum);
    };
    const TensorView slice = output.narrowed(axis, sample, 1);
    for_each_index(slice.shape, [&](const Extents& index) { slice.set(index, value_at(index)); });
  }
}

int64_t Sampler::most_taps(const Resize& op, const Evaluation& evaluation) {
  if (!op.interpolates()) return 1;
  const auto length = static_cast<double>(evaluation.inputs[Resize::kData].shape[op.axis]);
  const double least_extent = static_cast<double>(evaluation.output().shape[op.axis]) - kExtentBelow;
  const double width = 2 * radius_of(op.filter) * stretch_of(op, length, least_extent);
  return static_cast<int64_t>(std::min(std::ceil(width) + 1, length));
}

Sampler::Sampler(const Resize& op, const Evaluation& evaluation)
    : op_(op),
      length_(static_cast<double>(evaluation.inputs[Resize::kData].shape[op.axis])),
      count_(static_cast<double>(evaluation.output().shape[op.axis])) {
  const auto number = [&](Resize::Input input) { return evaluation.inputs[input].get({}).as_real(); };
  // Whatever the input holds, even NaN, this keeps the taps within most_taps().
  extent_ = std::fmin(std::fmax(number(Resize::kExtent), count_ - kExtentBelow), count_ + kExtentAbove);
  // A whole extent may come from a ratio of sizes, and so be off by a rounding.
  if (std::abs(extent_ - count_) <= count_ * 0x1p-50) extent_ = count_;
  if (op.alignment != Alignment::kRegion) return;
  start_ = number(Resize::kStart);
  end_ = number(Resize::kEnd);
}

// Each formula divides last, so that a position that is whole, or halfway, comes out as just that.
double Sampler::position(double sample) const {
  if (extent_ == length_ && start_ == 0 && end_ == 1) return sample;
  const double center = (sample + 0.5) * length_ / extent_;
  const double gaps = count_ - 1;
  switch (op_.alignment) {
    using enum Alignment;
    case kHalfPixel: return center - 0.5;
    case kHalfPixelSymmetric: return (sample + 0.5 + (extent_ - count_) / 2) * length_ / extent_ - 0.5;
    case kHalfPixelUnlessSingle: return count_ > 1 ? center - 0.5 : 0;
    case kHalfPixelOfOutput: return center;
    case kCorners: return count_ > 1 ? sample * (length_ - 1) / gaps : 0;
    case kOrigin: return sample * length_ / extent_;
    case kRegion: break;
  }
  return count_ > 1 ? (start_ * (gaps - sample) + end_ * sample) * (length_ - 1) / gaps
                    : (start_ + end_) * (length_ - 1) / 2;
}

// A scale such as 0.6 is good only to float32, and its error would decide every tie. Dividing in float32, as
// ONNX Runtime does, cancels that error for most whole positions, and a tolerance does so for halfway ones.
double Sampler::position_in_float32(double sample) const {
  const auto scale = static_cast<float>(extent_ / length_);
  const auto length = static_cast<float>(length_);
  float result = 0;
  switch (op_.alignment) {
    using enum Alignment;
    case kHalfPixelUnlessSingle:
      if (count_ == 1) return 0;
      [[fallthrough]];
    case kHalfPixel: result = static_cast<float>(sample + 0.5) / scale - 0.5F; break;
    case kHalfPixelSymmetric: {
      const float margin = length / 2 * (1 - static_cast<float>(count_) / (scale * length));
      result = static_cast<float>(margin + (sample + 0.5) / scale - 0.5);
      break;
    }
    default: result = static_cast<float>(position(sample));
  }
  constexpr double kTolerance = 1e-6;
  const double halfway = std::floor(result) + 0.5;
  return std::abs(result - halfway) <= kTolerance ? halfway : result;
}

double Sampler::nearest(double sample) const {
  const bool is_exact = extent_ == count_ && start_ == 0 && end_ == 1;
  const double position = is_exact ? this->position(sample) : position_in_float32(sample);
  switch (op_.filter) {
    using enum Filter;
    case kCeil: return std::ceil(position);
    case kRoundHalfDown: return std::ceil(position - 0.5);
    case kRoundHalfUp: return std::floor(position + 0.5);
    case kCeilIfShrinking: return extent_ < length_ ? std::ceil(position) : std::floor(position);
    default: return std::floor(position);
  }
}

double Sampler::weight(double distance) const {
  if (op_.filter == Filter::kLinear) return 1 - distance;
  const double slope = op_.cubic_slope;
  return distance <= 1 ? ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
                       : slope * (distance - 1) * (distance - 2) * (distance - 2);
}

Interval Sampler::taps(int64_t sample, double* weights) const {
  const double center = position(static_cast<double>(sample));
  const bool is_inside = center >= 0 && center <= length_ - 1;
  if (op_.alignment == Alignment::kRegion && !is_inside) return {};

  const auto clamped = [&](int64_t tap) { return std::clamp<int64_t>(tap, 0, std::llround(length_) - 1); };
  if (!op_.interpolates()) {
    const int64_t only = clamped(std::llround(nearest(static_cast<double>(sample))));
    weights[0] = 1;
    return {only, only + 1};
  }

  const double stretch = stretch_of(op_, length_, extent_);
  const double radius = radius_of(op_.filter) * stretch;
  const int64_t first = std::llround(std::floor(center - radius)) + 1;
  const int64_t last = std::llround(std::ceil(center + radius)) - 1;
  const Interval taps{clamped(first), clamped(last) + 1};
  const std::span<double> used(weights, taps.size());
  std::ranges::fill(used, 0);
  double total = 0;
  for (int64_t tap = first; tap <= last; ++tap) {
    if (op_.excludes_outside && tap != clamped(tap)) continue;
    const double share = weight(std::abs(static_cast<double>(tap) - center) / stretch);
    used[clamped(tap) - taps.begin] += share;
    total += share;
  }
  for (double& share : used) share /= total == 0 ? 1 : total;
  return taps;
}

Types Pad::infer(Inference& inference) const {
  const std::span<const Type> inputs = inference.inputs(padding == Padding::kConstant ? 2 : 1);
  Type output = inputs[0];
  if (output.rank() == 0 || before.size() != output.rank() || after.size() != output.rank())
    fail(ErrorKind::kInvalidModel, "it has {} pads for {}", before.size() + after.size(), output);
  if (padding == Padding::kConstant && inputs[1] != Type{output.element, {}})
    fail(ErrorKind::kInvalidModel, "{} cannot be padded with {}", output, inputs[1]);
  for (size_t axis = 0; axis < output.rank(); ++axis) {
    const Size kept = output.shape[axis] + min(before[axis], 0) + min(after[axis], 0);
    output.shape[axis] = output.shape[axis] + before[axis] + after[axis];
    // The constant may be cut away again, from the other end.
    inference.require_at_most(0, padding == Padding::kConstant ? output.shape[axis] : kept,
                              "the negative pads take more than the axis has");
    if (padding != Padding::kConstant)
      inference.require_at_most(min(output.shape[axis], 1), kept, "an empty axis has nothing to repeat");
  }
  return {output};
}

void Pad::evaluate(const Evaluation& evaluation) const {
  std::vector<PaddedAxis> axes;
  for (size_t axis = 0; axis < before.size(); ++axis) axes.emplace_back(*this, evaluation, axis);
  for_each_index(evaluation.output().shape, [&](const Extents& index) {
    Extents source;
    for (size_t axis = 0; axis < axes.size(); ++axis) source.push_back(axes[axis].source(index[axis]));
    const bool is_constant = std::ranges::contains(source, PaddedAxis::kNowhere);
    evaluation.output().set(index,
                            is_constant ? evaluation.inputs[1].get({}) : evaluation.inputs[0].get(source));
  });
}

PaddedAxis::PaddedAxis(const Pad& op, const Evaluation& evaluation, size_t axis)
    : padding_(op.padding),
      before_(op.before[axis].evaluate(evaluation.symbols)),
      kept_{std::max<int64_t>(-before_, 0),
            std::min(evaluation.inputs[0].shape[axis], evaluation.output().shape[axis] - before_)} {
  // Nothing is kept where a negative amount reaches past the other end.
  if (kept_.size() < 0) kept_ = {-before_, -before_};
}

int64_t PaddedAxis::source(int64_t position) const {
  const int64_t offset = position - interior().begin;
  const int64_t last = kept_.size() - 1;
  if (offset >= 0 && offset <= last) return kept_.begin + offset;
  switch (padding_) {
    using enum Padding;
    case kEdge: return offset < 0 ? kept_.begin : kept_.begin + last;
    case kReflect: return kept_.begin + (last == 0 ? 0 : last - std::abs(modulo(offset, 2 * last) - last));
    case kWrap: return kept_.begin + modulo(offset, kept_.size());
    default: return kNowhere;
  }
}

}  // namespace tilefuse::ir
