// Proves what a decoder's sizes and positions are, for every step of every sequence that fits its context.
#pragma once

#include "passes/paging/step.h"

namespace tilefuse::passes {

// For a size, slope * (the step's tokens) + offset. For a value, slope * (each token's position) + offset.
struct Line {
  int64_t slope;
  ir::Scalar offset;
  int64_t jump = 0;  // Is added once the sequence is longer than the prover's restart length.
};

class Prover {
 public:
  // Of a sequence, and of what an encoder makes.
  static constexpr int64_t kLongest = 1 << 22;

  // Throws Unpageable if the model rejects even a sequence of two tokens.
  explicit Prover(const Decoder& decoder);

  // The longest sequence that the model can make one token at a time.
  int64_t context() const { return context_; }

  // What has been proved so far still holds.
  void shorten_context(int64_t length) { context_ = std::min(context_, length); }
  // The length past which some Line jumps, as LongRoPE's positions do; otherwise 0.
  int64_t restart_length() const { return restart_length_; }

  // A size of the model in a step of so many tokens, unless it depends on more than their number.
  std::optional<ir::Size> size_for(const ir::Size& size, const ir::Size& tokens);
  // The same for a value's shape. It throws Unpageable if there is none.
  ir::Shape shape_for(const ir::Value* value, const ir::Size& tokens);
  // For a value that depends on no token: the Line that gives each element from its token's position, if
  // there is one. With a slope of 0 the value need not have an axis of tokens.
  std::optional<Line> line_of(const ir::Value* value);

  // Calls `claim` for each step that has `query` among its new positions and reaches at least to `last`. The
  // claim throws Unproved where it does not hold, which is passed on unless the model rejects that step.
  void in_every_step(Cells& cells, const Affine& query, const Affine& last,
                     const std::function<void(Step&)>& claim);
  // Whether the claim is true in all steps, for each of their new positions.
  bool always(const std::function<bool(Step&, const Affine& position)>& claim);

  Step step(Cells& cells, const Affine& past, const Affine& added,
            const Affine& source = Decoder::kUsualSource) {
    return {decoder_, tables_, cells, past, added, source};
  }

 private:
  // Makes the line jump where single tokens first leave it.
  void find_jump(const ir::Value* value, Line& line, int64_t& length);
  // Ends the context before the first token that `accepts` turns down.
  void limit_context(const std::function<bool(Step&)>& accepts);
  const ir::Check* failed_check(int64_t past, int64_t added);

  const Decoder& decoder_;
  Tables tables_;
  int64_t context_;
  int64_t restart_length_ = 0;
  std::map<ir::Size, std::optional<Line>> sizes_;
};

}  // namespace tilefuse::passes
