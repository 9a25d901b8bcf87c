// Ops with no inputs, whose elements follow from the sizes alone.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// A small integer or bool tensor whose elements are sizes, such as the result of ONNX's Shape.
struct Sizes {
  static constexpr std::string_view kName = "Sizes";
  ElementType type = ElementType::kInt64;
  Shape shape;
  std::vector<Size> elements;

  void fields(this auto& self, const auto& visit) {
    visit("type", self.type);
    visit("shape", self.shape);
    visit("elements", self.elements);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The int64 vector 0, 1, ..., count - 1.
struct Iota {
  static constexpr std::string_view kName = "Iota";
  Size count;

  void fields(this auto& self, const auto& visit) { visit("count", self.count); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace tilefuse::ir
