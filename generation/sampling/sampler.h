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
  explicit Sampler(const Request& request);

  // Whether it draws, but has no seed yet. It must then get one before it picks.
  bool needs_seed() const { return temperature_ > 0 && !seed_; }
  void set_seed(uint64_t seed);
  // None if it never draws.
  std::optional<uint64_t> seed() const { return seed_; }

  // If not 0, `pick` gives the same token from any of the logits, in their order, that include this many of
  // the largest.
  int64_t likeliest() const;

  // Nothing if a logit is NaN, or the largest is not finite. Of equal logits, the first counts as the larger.
  std::optional<int64_t> pick(std::span<const float> logits);

 private:
  int64_t draw(std::span<const float> logits, float largest);

  double temperature_;
  int64_t top_k_;
  double top_p_;
  double min_p_;
  std::optional<uint64_t> seed_;
  std::mt19937_64 random_;
};

}  // namespace tilefuse::generation
