#pragma once

#include <cstdint>
#include <vector>

namespace tilefuse::generation {

// If the last few tokens have occurred before, appends `count` more as they went on then.
void append_drafts(std::vector<int64_t>& tokens, int64_t count);

}  // namespace tilefuse::generation
