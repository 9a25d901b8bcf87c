// Ops that carry a decoder's state from one step to the next.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// From (past, added, lengths), where the first two are [sequences, heads, positions, width]: for each
// sequence, the first lengths[s] positions of the past, then those added, and then zeros up to `capacity`.
struct Append {
  static constexpr std::string_view kName = "Append";
  Size capacity;

  void fields(this auto& self, const auto& visit) { visit("capacity", self.capacity); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The tokens, positions, lengths and slots for the next step over a paged cache; docs/operators.md has the
// rules. With the last two inputs, each sequence has a row for its token and one for each of its drafts.
struct AdvanceStep {
  static constexpr std::string_view kName = "AdvanceStep";
  enum Input : size_t { kTokens, kSampled, kPositions, kLengths, kSlots, kTables, kDrafts, kAccepted };
  // The inputs that the outputs replace, in order. An output may be in the same memory.
  static constexpr std::array kAdvanced{kTokens, kPositions, kLengths, kSlots};
  int64_t block_size = 1;
  // Every sequence takes its block from the first row of the tables, plus its own number times their width.
  bool strided = false;

  void fields(this auto& self, const auto& visit) {
    visit("block_size", self.block_size);
    visit_optional(visit, "strided", self.strided);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;

  [[noreturn]] static void refuse_position(int64_t sequence, Integer position, int64_t blocks,
                                           int64_t block_size);
  [[noreturn]] static void refuse_value(int64_t row, size_t output, Integer value, ElementType type);
};

}  // namespace tilefuse::ir
