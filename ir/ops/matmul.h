#pragma once

#include "ir/op.h"

namespace tilefuse::ir {

// epilogue(a · b, sides...), where a is [..., M, K], b is [..., K, N] and the leading axes broadcast.
// This is the only matmul. It has no flags for transposition, since every operand may be a strided view.
struct MatMul {
  static constexpr std::string_view kName = "MatMul";
  static constexpr size_t kOperands = 2;
  Program epilogue;

  void fields(this auto& self, const auto& visit) { visit("epilogue", self.epilogue); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The type and the value of a bare a · b, for ops that are defined in terms of it.
Type infer_product(Inference& inference, const Type& a, const Type& b);
Tensor evaluate_product(const TensorView& a, const TensorView& b);

// `operand` with its leading axes broadcast to those of `result`, and its last two left alone.
TensorView broadcast_batch(const TensorView& operand, const Extents& result);

}  // namespace tilefuse::ir
