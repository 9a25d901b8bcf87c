// Every exporter spells positions and masks its own way, and each of its versions another. So they are
// recognised by what they compute, in a few steps of a sequence that has no padding.
#pragma once

#include "ir/program.h"
#include "passes/paging/decoder.h"

namespace tilefuse::passes {

// A value that is the same for every token, or that is each token's position plus `offset`.
struct Formula {
  bool follows_position;
  int64_t offset;

  friend bool operator==(const Formula&, const Formula&) = default;
};

// One step of a decoder, for the values that depend on no token.
class Probe {
 public:
  // Throws unless the model accepts such a step.
  Probe(const Decoder& decoder, int64_t past, int64_t added);

  // The greatest length, up to `limit`, that the model's checks on sizes allow.
  static int64_t longest_accepted(const Decoder& decoder, int64_t limit);

  int64_t past() const { return past_; }
  int64_t added() const { return added_; }
  int64_t evaluate(const ir::Size& size) const { return size.evaluate(symbols_); }
  const ir::Tensor& evaluate(const ir::Value* value);

  // Positions are recognised in integers, and constants in bools, such as whether a token sees no key at all.
  std::optional<Formula> formula_of(const ir::Value* value);

 private:
  ir::Tensor make_input(const ir::Value* input) const;

  const Decoder& decoder_;
  int64_t past_;
  int64_t added_;
  std::vector<int64_t> symbols_;
  std::unordered_map<const ir::Value*, ir::Tensor> known_;
};

// What an attention does with its scores, once its mask is taken out.
struct CausalScores {
  ir::Program program;
  int64_t window = 0;
};

// Throws kUnsupported unless the attention's side inputs hide just the later keys, and those outside a
// window, and treat all others alike. The last probe must be at the end of the longest sequence.
CausalScores recognise_mask(const Decoder& decoder, const ir::Node& attention, std::span<Probe> probes);

}  // namespace tilefuse::passes
