// Ops that make each element from its neighbours. Pooling and resizing are separable, so those ops work along
// one axis, and an image takes one op for each spatial axis.
#pragma once

#include "ir/ops/reductions.h"

namespace tilefuse::ir {

// Consecutive positions: begin, begin + 1, ..., end - 1.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Of the i in [0, count), those for which start + i * step lies in [0, length). The step is positive.
Interval steps_within(int64_t length, int64_t start, int64_t step, int64_t count);

enum class Pooling {
  kMax,
  kArgMax,  // The position along the axis of the window's first maximum, as int64.
  kSum,
  kMean,
  kPaddedMean,  // The padding counts as zeros.
};

std::string_view format_as(Pooling pooling);
void parse(std::string_view name, Pooling& pooling);

// Combines each of `count` windows along `axis`. Tap t of window i is at i * stride + t * dilation - before,
// and is left out if the input has no such position.
struct Pool {
  static constexpr std::string_view kName = "Pool";
  static constexpr int64_t kLargestStep = INT32_MAX;  // Of taps, stride and dilation.
  Pooling pooling = Pooling::kMax;
  int64_t axis = 0;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Size before;
  Size after;
  Size count;

  void fields(this auto& self, const auto& visit) {
    visit("pooling", self.pooling);
    visit("axis", self.axis);
    visit("taps", self.taps);
    visit("stride", self.stride);
    visit("dilation", self.dilation);
    visit("before", self.before);
    visit("after", self.after);
    visit("count", self.count);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;

  // From a window's first tap to its last.
  int64_t span() const { return (taps - 1) * dilation + 1; }
  bool is_mean() const { return pooling == Pooling::kMean || pooling == Pooling::kPaddedMean; }
  Monoid monoid(ElementType type) const {
    return monoid_of(is_mean() || pooling == Pooling::kSum ? Reduction::kSum : Reduction::kMax, type);
  }
  static OpTraits traits() { return {.axis_order = OpTraits::AxisOrder::kSameAsInputs}; }
};

// Where a Pool's windows lie in one run.
class Windows {
 public:
  Windows(const Pool& op, const Evaluation& evaluation);

  int64_t position(int64_t window, int64_t tap) const {
    return window * op_->stride + tap * op_->dilation - before_;
  }
  // Those that meet the input.
  Interval taps(int64_t window) const;
  // What a mean divides by.
  int64_t divisor(int64_t window) const;

 private:
  const Pool* op_;
  int64_t before_;
  int64_t length_;
  int64_t after_;
};

// The first five take one element, and differ in how they round a position.
enum class Filter {
  kFloor,
  kCeil,
  kRoundHalfDown,
  kRoundHalfUp,
  kCeilIfShrinking,  // And otherwise the floor.
  kLinear,
  kCubic,
};

// Where in the input an element of the output lies: ONNX's coordinate transformations.
enum class Alignment {
  kHalfPixel,
  kHalfPixelSymmetric,
  kHalfPixelUnlessSingle,
  kHalfPixelOfOutput,
  kCorners,
  kOrigin,
  kRegion,
};

std::string_view format_as(Filter filter);
void parse(std::string_view name, Filter& filter);
std::string_view format_as(Alignment alignment);
void parse(std::string_view name, Alignment& alignment);

// Samples `axis` at `count` positions. The inputs after the first are float64 scalars:
//
//   extent       the axis's length times the scale, which `count` is a rounding of
//   start, end   only for Alignment::kRegion: the part to sample, where 0 and 1 are the ends of the axis
struct Resize {
  static constexpr std::string_view kName = "Resize";
  enum Input : size_t { kData, kExtent, kStart, kEnd };
  int64_t axis = 0;
  Size count;
  Filter filter = Filter::kFloor;
  Alignment alignment = Alignment::kHalfPixel;
  double cubic_slope = -0.75;     // Of the cubic filter at a distance of 1.
  bool antialias = false;         // Widens the filter by as much as the axis shrinks.
  bool excludes_outside = false;  // Otherwise the ends of the axis repeat.
  double fill = 0;                // Where a region leaves the input.

  void fields(this auto& self, const auto& visit) {
    visit("axis", self.axis);
    visit("count", self.count);
    visit("filter", self.filter);
    visit("alignment", self.alignment);
    visit_optional(visit, "cubic_slope", self.cubic_slope, -0.75);
    visit_optional(visit, "antialias", self.antialias);
    visit_optional(visit, "excludes_outside", self.excludes_outside);
    visit_optional(visit, "fill", self.fill);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;

  bool interpolates() const { return filter == Filter::kLinear || filter == Filter::kCubic; }
  static OpTraits traits() { return {.axis_order = OpTraits::AxisOrder::kSameAsInputs}; }
};

// What each element of a Resize is made from, in one run.
class Sampler {
 public:
  // The most elements that any sample takes. It follows from the shapes alone.
  static int64_t most_taps(const Resize& op, const Evaluation& evaluation);

  Sampler(const Resize& op, const Evaluation& evaluation);

  // Gives the elements that make up a sample, and writes a weight for each. There are none for the fill.
  Interval taps(int64_t sample, double* weights) const;

 private:
  double position(double sample) const;
  double position_in_float32(double sample) const;
  double nearest(double sample) const;
  double weight(double distance) const;

  const Resize& op_;
  double length_;
  double count_;
  double extent_;
  double start_ = 0;
  double end_ = 1;
};

enum class Padding { kConstant, kEdge, kReflect, kWrap };

std::string_view format_as(Padding padding);
void parse(std::string_view name, Padding& padding);

// From (data, a scalar for Padding::kConstant): the data with more elements before and after each axis. A
// negative amount takes elements away, before any are repeated.
struct Pad {
  static constexpr std::string_view kName = "Pad";
  Padding padding = Padding::kConstant;
  Shape before;
  Shape after;

  void fields(this auto& self, const auto& visit) {
    visit("padding", self.padding);
    visit("before", self.before);
    visit("after", self.after);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static OpTraits traits() { return {.axis_order = OpTraits::AxisOrder::kSameAsInputs}; }
  bool map_axis(AxisMap& map) const {
    return before[map.axis()] == 0 && after[map.axis()] == 0 && map.link(0, map.axis());
  }
};

// One axis of a Pad, in one run.
class PaddedAxis {
 public:
  static constexpr int64_t kNowhere = -1;

  PaddedAxis(const Pad& op, const Evaluation& evaluation, size_t axis);

  // For constant padding: the same, with each position standing for so many consecutive ones.
  void subdivide(int64_t parts) {
    before_ *= parts;
    kept_ = {kept_.begin * parts, kept_.end * parts};
  }

  // The positions of the output that are not padding.
  Interval interior() const { return {kept_.begin + before_, kept_.end + before_}; }
  // The position in the input that one in the output repeats, or kNowhere for the constant.
  int64_t source(int64_t position) const;

 private:
  Padding padding_;
  int64_t before_;
  Interval kept_;
};

}  // namespace tilefuse::ir
