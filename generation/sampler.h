#pragma once

#include <optional>
#include <random>
#include <span>
#include <vector>

#include "tilefuse/generator.h"

namespace tilefuse::generation {

// Picks one sequence's tokens. Each takes one random number, so it does not matter which step it comes in.
class Sampler {
 public:
  // Throws kInvalidArgument for a setting that is out of range.
  explicit Sampler(const Request& request);

  // Nothing if a logit is NaN, or the largest is not finite. Of equal logits, the first counts as the larger.
  std::optional<int64_t> pick(std::span<const float> logits);

 private:
  int64_t draw(std::span<const float> logits, float largest);

  double temperature_;
  int64_t top_k_;
  double top_p_;
  std::mt19937_64 random_;
};

}  // namespace tilefuse::generation
