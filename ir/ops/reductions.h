// Ops that combine the elements along an axis.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

enum class Reduction { kSum, kMean, kProduct, kMin, kMax };

std::string_view format_as(Reduction reduction);
void parse(std::string_view name, Reduction& reduction);

// How a reduction combines two elements, and what it starts from. A mean is a sum, divided afterwards.
struct Monoid {
  Function combine;
  Scalar identity;
};

Monoid monoid_of(Reduction reduction, ElementType type);

// Each of `axes`, which ascend, stays in the output with size 1.
struct Reduce {
  static constexpr std::string_view kName = "Reduce";
  Reduction reduction = Reduction::kSum;
  Axes axes;

  void fields(this auto& self, const auto& visit) {
    visit("reduction", self.reduction);
    visit("axes", self.axes);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  bool map_axis(AxisMap& map) const {
    return !std::ranges::contains(axes, map.axis()) && map.link_broadcasts();
  }
};

// Running sums along `axis`, each with its own element unless `exclusive`.
struct CumulativeSum {
  static constexpr std::string_view kName = "CumulativeSum";
  int64_t axis = 0;
  bool exclusive = false;

  void fields(this auto& self, const auto& visit) {
    visit("axis", self.axis);
    visit("exclusive", self.exclusive);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  bool map_axis(AxisMap& map) const { return map.axis() != axis && map.link_broadcasts(); }
};

// The same with products.
struct CumulativeProduct {
  static constexpr std::string_view kName = "CumulativeProduct";
  int64_t axis = 0;
  bool exclusive = false;

  void fields(this auto& self, const auto& visit) {
    visit("axis", self.axis);
    visit("exclusive", self.exclusive);
  }
  Types infer(Inference& inference) const { return CumulativeSum{axis}.infer(inference); }
  void evaluate(const Evaluation& evaluation) const;
  bool map_axis(AxisMap& map) const { return map.axis() != axis && map.link_broadcasts(); }
};

// exp(x - max(x)) / sum(exp(x - max(x))) along the last axis. A row that holds NaN or +infinity, or
// nothing but -infinity, is all NaN.
struct Softmax {
  static constexpr std::string_view kName = "Softmax";

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static bool map_axis(AxisMap& map) { return map.from_end() > 0 && map.link_broadcasts(); }
};

// epilogue(d / sqrt(mean(d * d) + epsilon), sides...) along the last axis, where d is x - mean(x) if
// `centered` (LayerNorm) and x itself if not (RMSNorm). The scale and the bias are in the epilogue.
struct Normalize {
  static constexpr std::string_view kName = "Normalize";
  static constexpr size_t operand_count() { return 1; }
  double epsilon = 0;
  bool centered = true;
  Program epilogue;

  void fields(this auto& self, const auto& visit) {
    visit("epsilon", self.epsilon);
    visit("centered", self.centered);
    visit("epilogue", self.epilogue);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static bool map_axis(AxisMap& map) { return map.from_end() > 0 && map.link_broadcasts(); }
};

}  // namespace tilefuse::ir
