#pragma once

#include <limits>

#include "ir/op.h"

namespace tilefuse::ir {

// Float32 or float64 that are uniform in [0, 1). There is no state: an element follows from the key and its
// row-major position alone, so it is the same in every run, and whichever thread draws it.
struct Random {
  static constexpr std::string_view kName = "Random";
  ElementType type = ElementType::kFloat32;
  Shape shape;
  int64_t key = 0;

  void fields(this auto& self, const auto& visit) {
    visit("type", self.type);
    visit("shape", self.shape);
    visit("key", self.key);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;

  // SplitMix64's output at `position`, cut to the bits that a Float holds. Saved plans rely on these values.
  template <std::floating_point Float>
  Float draw(int64_t position) const {
    constexpr int kDigits = std::numeric_limits<Float>::digits;
    const uint64_t bits = mix(key + (position + uint64_t{1}) * 0x9E3779B97F4A7C15);
    return static_cast<Float>(static_cast<int64_t>(bits >> (64 - kDigits))) / (int64_t{1} << kDigits);
  }

  // A bijection in which each bit of the result depends on all of x.
  static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }
};

}  // namespace tilefuse::ir
