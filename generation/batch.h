#pragma once

#include <cstdint>
#include <span>

namespace tilefuse::generation {

// One sequence's part in a step.
struct BatchEntry {
  int64_t sequence;
  int64_t first_position;
  std::span<const int64_t> tokens;
  int64_t logit_count;  // For the last of the tokens.
  std::span<const int64_t> blocks;
  std::span<const int64_t> sampled;  // By the step before, if the sequence is past its prompt.
};

using Batch = std::span<const BatchEntry>;

}  // namespace tilefuse::generation
