#pragma once

#include "ir/graph/op.h"
#include "ir/quantization.h"

namespace tilefuse::ir {

// The order [batch, spatial..., channels], which is how a convolution reads and writes best.
Axes channels_last(size_t rank);

// epilogue(prologue(decode(a)) convolved with decode(b), sides...). The input a is [batch, channels,
// spatial...], and so is the result. The weight b is a matrix. It has a row for each tap of the window, in
// row-major order, and within that for each input channel of a group; and a column for each output channel.
//
// Along a spatial axis, tap t joins output o to input o * stride + t * dilation - pad. If the op is
// transposed, it joins input i to output i * stride + t * dilation - pad. Beyond its ends, the prologue's
// result counts as zero.
struct Conv : EncodedOperands {
  static constexpr std::string_view kName = "Conv";
  // These keep every position far from overflow.
  static constexpr int64_t kMaxStride = 1 << 15;
  static constexpr int64_t kMaxExtent = 1 << 24;  // Of a window, a dilation or a pad.

  Axes window;
  Axes strides;
  Axes dilations;
  Shape pads;     // Before the first position. Those after the last follow from the lengths.
  Shape lengths;  // Of the result's spatial axes.
  int64_t groups = 1;
  bool transposed = false;
  Program prologue;  // Of the input alone.
  Program epilogue;

  void fields(this auto& self, const auto& visit) {
    visit("window", self.window);
    visit("strides", self.strides);
    visit("dilations", self.dilations);
    visit("pads", self.pads);
    visit("lengths", self.lengths);
    visit_optional(visit, "groups", self.groups, 1);
    visit_optional(visit, "transposed", self.transposed);
    visit("prologue", self.prologue);
    visit("epilogue", self.epilogue);
    self.encoding_fields(visit);
  }

  // Whether the input may have this encoding: one scale in all, or one for each channel.
  static bool takes_input_in(const Encoding& encoding);
  // The type of the sums, before the epilogue.
  ElementType product_type(ElementType weight) const { return b.has_scale ? b.decoded : weight; }
  // Throws unless the window, the strides, the dilations and the groups suit so many spatial axes.
  void check_window(size_t axes) const;

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static OpTraits traits() { return {.axis_order = OpTraits::AxisOrder::kChannelsLast}; }
};

}  // namespace tilefuse::ir
