#pragma once

#include "ir/graph/op.h"
#include "ir/quantization.h"

namespace tilefuse::ir {

// program(x, sides...), where x is first normalized along its last axis if `normalizes`, as by Normalize. It
// keeps the type of x, which is float32.
struct RowPrologue {
  bool normalizes = false;
  bool centered = false;
  double epsilon = 0;
  Program program;
  int64_t side_count = 0;

  bool empty() const { return !normalizes && program.empty() && side_count == 0; }
  void fields(this auto& self, const auto& visit) {
    visit_optional(visit, "normalizes", self.normalizes);
    visit_optional(visit, "centered", self.centered);
    visit_optional(visit, "epsilon", self.epsilon);
    if (!std::is_const_v<std::remove_reference_t<decltype(self)>> || !self.program.empty())
      visit("prologue", self.program);
    visit_optional(visit, "prologue_sides", self.side_count);
  }
  // Whether the result has the type of x, in every run.
  bool keeps_type(const Type& x, std::span<const Type> sides) const;
  Tensor apply(const TensorView& x, std::span<const TensorView> sides) const;
};

// epilogue(decode(prologue(a)) · decode(b), sides...), where a is [..., M, K], b is [..., K, N] and the
// leading axes broadcast. This is the only matmul. It has no flags for transposition, since every operand may
// be a strided view.
struct MatMul : EncodedOperands {
  static constexpr std::string_view kName = "MatMul";
  // Rounded activations share a scale for at most this many values of k. Rotation spreads their outliers, so
  // rotated ones may share it over more of the weight's block, if its codes have more than 4 bits.
  static constexpr int64_t kActivationBlock = 32;
  static constexpr int64_t kRotatedActivationBlock = 256;
  // Integer products take this many values of k at a time, so a scale must hold for a multiple of it.
  static constexpr int64_t kIntegerStep = 8;

  Program epilogue;
  // Lets a be rounded to int8, where b's codes allow integer products: see rounding_block.
  bool int8_activations = false;
  // Lets a be rounded to bfloat16, where b's codes are that: see rounds_to_bfloat16. It also says that those
  // codes are b's values, so any scale is 1.
  bool bfloat16_activations = false;
  // Says that b was stored after rotate_blocks along K. Then a is rotated to match, before any rounding.
  bool rotated = false;
  // Says that b is a stack of matrices, such as a model's experts, from which a last operand of int64 picks
  // one for each place in the batch. That is a product with Gather(b, indices), which copies nothing.
  bool indexed = false;
  // Its side inputs are the last operands. Only the last passes make one, so no other has to handle it.
  RowPrologue prologue;

  void fields(this auto& self, const auto& visit) {
    visit("epilogue", self.epilogue);
    self.encoding_fields(visit);
    visit_optional(visit, "int8_activations", self.int8_activations);
    visit_optional(visit, "bfloat16_activations", self.bfloat16_activations);
    visit_optional(visit, "rotated", self.rotated);
    visit_optional(visit, "indexed", self.indexed);
    self.prologue.fields(visit);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the base counts only what it encodes.
  size_t operand_count() const {
    return EncodedOperands::operand_count() + (indexed ? 1 : 0) + prologue.side_count;
  }
  template <class T>
  std::span<const T> prologue_sides(std::span<const T> inputs) const {
    return inputs.first(operand_count()).last(prologue.side_count);
  }
  template <class T>
  const T& indices(std::span<const T> inputs) const {
    return inputs[operand_count() - 1];
  }

  // The type of the product, before the epilogue.
  ElementType product_type(ElementType first_input) const { return a.has_scale ? a.decoded : first_input; }

  // Whether the operands' codes can be multiplied as integers just as they are.
  bool is_integer_product(std::span<const Type> inputs) const;
  // If a is rounded, the number of values of k that share a scale; otherwise 0. In each such block, a
  // becomes round(a * (127 / largest)) * (largest / 127), and all NaN if it holds NaN or an infinity.
  int64_t rounding_block(std::span<const Type> inputs) const;
  // Whether a is rounded to the nearest bfloat16.
  bool rounds_to_bfloat16(std::span<const Type> inputs) const;
  // Whether it goes over the rows of a before it multiplies, which is where a prologue costs least.
  bool suits_prologue(std::span<const Type> inputs) const;

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  bool map_axis(AxisMap& map) const;
  // The same for K, which is the last axis of a. Each part gives a term of the product.
  bool map_depth(AxisMap& map) const;
};

// The type, the shape and the value of a bare a · b, for ops that are defined in terms of it.
Type infer_product(Inference& inference, const Type& a, const Type& b);
Extents product_extents(const Extents& a, const Extents& b);
Tensor evaluate_product(const TensorView& a, const TensorView& b);

// `operand` with its leading axes broadcast to those of `result`, and its last two left alone.
TensorView broadcast_batch(const TensorView& operand, const Extents& result);

}  // namespace tilefuse::ir
