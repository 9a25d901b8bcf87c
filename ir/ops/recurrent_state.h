// The recurrent layers of a paged decoder. A step's tokens are of many sequences, whose states lie in the
// slots of a pool. The pool is an input of the model, and these ops write to it.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// Reads the last two inputs of such an op, int64[tokens], and throws kInvalidArgument for one out of range.
class StateSlots {
 public:
  static constexpr size_t kInputs = 2;
  // A token starts from the state in a slot, or else:
  static constexpr int64_t kContinue = -1;  // from that after the token before it, or
  static constexpr int64_t kZeros = -2;     // from nothing, at the start of a sequence.

  explicit StateSlots(std::span<const TensorView> inputs, int64_t slots)
      : reads_(inputs[inputs.size() - 2]), writes_(inputs.back()), slots_(slots) {}

  int64_t read_by(int64_t token) const;
  // The slot that takes the state after the token, if any.
  std::optional<int64_t> written_by(int64_t token) const;

 private:
  const TensorView& reads_;
  const TensorView& writes_;
  int64_t slots_;
};

// A causal convolution of each channel on its own. Its state is the last inputs of a sequence.
struct StatefulConv {
  static constexpr std::string_view kName = "StatefulConv";
  enum Input : size_t {
    kPool,     // [slots, taps - 1, channels]
    kX,        // [tokens, channels], as is the result.
    kWeights,  // [taps, channels]: the last tap is for the token itself.
    kReads,
    kWrites,
    kInputCount
  };

  static Types infer(Inference& inference);
  static void evaluate(const Evaluation& evaluation);
  static OpTraits traits() { return {.written_inputs = 1U << kPool}; }
  static bool map_axis(AxisMap& map) {
    return map.axis() == 1 && map.link(kPool, 2) && map.link(kX, 1) && map.link(kWeights, 1);
  }
};

// LinearAttention, whose inputs lose the axis of the batch. The first is the pool, [slots, heads, k, v], and
// the reads and writes follow the last. Its result is [tokens, heads, group, v].
struct StatefulLinearAttention {
  static constexpr std::string_view kName = "StatefulLinearAttention";

  static Types infer(Inference& inference);
  static void evaluate(const Evaluation& evaluation);
  static OpTraits traits() { return {.written_inputs = 1}; }
  static bool map_axis(AxisMap& map);
};

}  // namespace tilefuse::ir
