// Ops that compute each element from the elements at the same place, with NumPy's broadcasting.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// One scalar function.
struct Elementwise {
  static constexpr std::string_view kName = "Elementwise";
  Function function = Function::kCast;
  ElementType target = ElementType::kFloat32;  // Only for kCast.

  void fields(this auto& self, const auto& visit) {
    visit("function", self.function);
    if (self.function == Function::kCast) visit("target", self.target);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static OpTraits traits() { return {.axis_order = OpTraits::AxisOrder::kSameAsInputs}; }
  static bool map_axis(AxisMap& map) { return map.link_broadcasts(); }
};

// Several scalar functions, fused.
struct Map {
  static constexpr std::string_view kName = "Map";
  Program program;

  void fields(this auto& self, const auto& visit) { visit("program", self.program); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const {
    program.evaluate(evaluation.inputs, evaluation.output());
  }
  static OpTraits traits() { return {.axis_order = OpTraits::AxisOrder::kSameAsInputs}; }
  static bool map_axis(AxisMap& map) { return map.link_broadcasts(); }
};

// What an Elementwise or a Map computes from inputs of these types. Nothing for other ops.
std::optional<Program> program_of(const Op& op, std::span<const Type> inputs);

// The type that `epilogue` makes of an op's own result and its side inputs.
Type infer_epilogue(Inference& inference, const Program& epilogue, const Type& result,
                    std::span<const Type> sides);
void evaluate_epilogue(const Program& epilogue, const TensorView& result, std::span<const TensorView> sides,
                       const TensorView& output);

}  // namespace tilefuse::ir
