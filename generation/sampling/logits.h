// What is read from one row of logits.
#pragma once

#include <optional>
#include <span>

#include "tilefuse/generator.h"

namespace tilefuse::generation {

// The position of the first largest logit. Nothing if that is not finite, or if any is NaN.
std::optional<size_t> find_largest(std::span<const float> logits);

// The logits must have a largest one. A token that they do not cover has a probability of 0.
TokenLogprob logprob_of(std::span<const float> logits, int64_t token, int64_t alternatives);

}  // namespace tilefuse::generation
