#pragma once

#include <limits>

#include "ir/graph/op.h"

namespace tilefuse::ir {

// SplitMix64's finalizer: a bijection in which each bit of the result depends on all of x. It keeps 0.
constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// SplitMix64's output at `position`.
constexpr uint64_t split_mix(uint64_t key, uint64_t position) {
  return mix_bits(key + (position + 1) * 0x9E3779B97F4A7C15);
}

// What sets one execution of a graph apart from all others, for its Random ops.
struct RandomState {
  uint64_t seed = 0;     // The session's.
  uint64_t counter = 0;  // The number of the run. In a loop's body, a hash of that and of the turns.

  // For a call of a control op's body. A branch of If keeps the state, as it would if it were inlined.
  RandomState for_body(const Op& control, int64_t turn) const;

  // Refers to this object, so a kernel that is bound once sees each new value.
  TensorView as_operand() const { return TensorView::dense(ElementType::kUint64, {2}, this); }
};

// Float32 or float64 that are uniform in [0, 1). The generator is counter-based: an element follows from the
// key, the RandomState and its row-major position alone, whichever thread or rank draws it.
//
// It has no inputs in a graph, but is no constant. A session or the interpreter passes the state as its one
// operand.
struct Random {
  static constexpr std::string_view kName = "Random";
  ElementType type = ElementType::kFloat32;
  Shape shape;
  int64_t key = 0;
  bool takes_session_seed = false;  // If not, the key holds the node's own seed.

  void fields(this auto& self, const auto& visit) {
    visit("type", self.type);
    visit("shape", self.shape);
    visit("key", self.key);
    visit_optional(visit, "takes_session_seed", self.takes_session_seed);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;

  // The key for the state that `operands` now hold. Users who have a seed rely on these values and `draw`'s.
  uint64_t current_key(std::span<const TensorView> operands) const;

  template <std::floating_point Float>
  static Float draw(uint64_t key, int64_t position) {
    constexpr int kDigits = std::numeric_limits<Float>::digits;
    return static_cast<Float>(static_cast<int64_t>(split_mix(key, position) >> (64 - kDigits))) /
           (int64_t{1} << kDigits);
  }
};

}  // namespace tilefuse::ir
