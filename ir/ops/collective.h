// Ops that every rank runs together. Their `evaluate` is that of a rank that is alone.
#pragma once

#include "ir/ops/matmul.h"
#include "ir/ops/reductions.h"

namespace tilefuse::ir {

// epilogue(x of rank 0 ∘ x of rank 1 ∘ ..., sides...), in that order. Integers wrap. Floats combine in
// float32 and are rounded once, and NaN wins in min and max.
struct AllReduce {
  static constexpr std::string_view kName = "AllReduce";
  static constexpr size_t operand_count() { return 1; }
  Reduction reduction = Reduction::kSum;
  Program epilogue;
  // Counts the collectives from 1, in the order of the model. Ranks whose graphs differ know them by this.
  int64_t sequence = 0;

  void fields(this auto& self, const auto& visit) {
    visit("reduction", self.reduction);
    visit("after", self.epilogue);
    visit("sequence", self.sequence);
  }
  static bool takes(ElementType type);
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  // The plain definition of the reduction itself, given each rank's x.
  Tensor combine(std::span<const TensorView> parts) const;
};

// reduce(matmul(the first inputs), the other inputs). As one step, it can send a part of the product while
// it computes the next.
struct MatMulAllReduce {
  static constexpr std::string_view kName = "MatMulAllReduce";
  MatMul matmul;
  AllReduce reduce;
  int64_t matmul_inputs = 0;

  void fields(this auto& self, const auto& visit) {
    self.matmul.fields(visit);
    self.reduce.fields(visit);
    visit("matmul_inputs", self.matmul_inputs);
  }
  // The type of what is reduced, for inputs that `infer` has accepted.
  Type partial_type(std::span<const Type> inputs) const;
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The inputs of all ranks, side by side along the last axis.
struct AllGather {
  static constexpr std::string_view kName = "AllGather";
  Axes widths;  // Of each rank's input.
  int64_t rank = 0;
  int64_t sequence = 0;

  void fields(this auto& self, const auto& visit) {
    visit("widths", self.widths);
    visit("rank", self.rank);
    visit("sequence", self.sequence);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The sequence number of a collective, and nothing for any other op.
std::optional<int64_t> sequence_of(const Op& op);
inline bool is_collective(const Op& op) { return sequence_of(op).has_value(); }

}  // namespace tilefuse::ir
