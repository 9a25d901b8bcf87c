// What a plan that was compiled for generation declares. docs/generation.md says how its inputs are filled.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tilefuse {

/// An input of the plan that holds what sequences carry from step to step.
struct StateInfo {
  enum class Kind {
    kPaged,        ///< Keys or values for every position, in blocks.
    kWindowed,     ///< The same, of which only the last `window` positions are read.
    kRecurrent,    ///< A fixed size for each sequence, in a slot.
    kWrittenOnce,  ///< Keys or values from an encoder, in blocks.
  };

  std::string input;
  Kind kind = Kind::kPaged;
  int64_t window = 0;
};

struct DecoderInfo {
  int64_t vocabulary = 0;  ///< The tokens that it takes. Its logits may have more columns, or fewer.
  int64_t context = 0;     ///< The most tokens in a sequence.
  /// If not 0, a sequence that grows longer than this is computed again from its start, as LongRoPE needs.
  int64_t restart_length = 0;
  std::vector<StateInfo> states = {};
  /// If not empty, why its cache could not be paged. It then generates one sequence at a time.
  std::string unpaged_reason = {};
};

}  // namespace tilefuse
