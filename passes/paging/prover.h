// Proves what a decoder's sizes and positions are, for every step of every sequence that fits its context.
#pragma once

#include "passes/paging/step.h"

namespace tilefuse::passes {

// For a size, slope * (the step's tokens) + offset. For a value, slope * (each token's position) + offset.
struct Line {
  int64_t slope;
  ir::Scalar offset;
};

class Prover {
 public:
  // Throws kUnsupported if the model rejects even a sequence of two tokens.
  explicit Prover(const Decoder& decoder);

  // The longest sequence that the model can make one token at a time.
  int64_t context() const { return context_; }

  // A size of the model in a step of so many tokens, unless it depends on more than their number.
  std::optional<ir::Size> size_for(const ir::Size& size, const ir::Size& tokens);
  // For a value that depends on no token: the Line that gives each element from its token's position, if
  // there is one. With a slope of 0 the value need not have an axis of tokens.
  std::optional<Line> line_of(const ir::Value* value);

  // Calls `claim` for each step that has `query` among its new positions and reaches at least to `last`. The
  // claim throws Unproved where it does not hold, which is passed on unless the model rejects that step.
  void in_every_step(Cells& cells, const Affine& query, const Affine& last,
                     const std::function<void(Step&)>& claim);
  // Whether the claim is true in all steps, for each of their new positions.
  bool always(const std::function<bool(Step&, const Affine& position)>& claim);

  Step step(Cells& cells, const Affine& past, const Affine& added) {
    return {decoder_, tables_, cells, past, added};
  }

 private:
  // Ends the context before the first token that `accepts` turns down.
  void limit_context(const std::function<bool(Step&)>& accepts);
  const ir::Check* failed_check(int64_t past, int64_t added);

  const Decoder& decoder_;
  Tables tables_;
  int64_t context_;
  std::map<ir::Size, std::optional<Line>> sizes_;
};

}  // namespace tilefuse::passes
