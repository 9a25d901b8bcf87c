#pragma once

#include <cstdint>
#include <vector>

namespace tilefuse::generation {

// Prompt lookup for speculative decoding: if the last few tokens have occurred before, appends the `count`
// tokens that followed them then.
void append_drafts(std::vector<int64_t>& tokens, int64_t count);

}  // namespace tilefuse::generation
