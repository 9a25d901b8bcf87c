#pragma once

#include <cstdint>

namespace tilefuse {

// Consecutive positions along an axis.
struct Range {
  int64_t begin;
  int64_t size;

  // One of `parts` nearly equal pieces.
  Range share(int64_t part, int64_t parts) const {
    const int64_t start = size * part / parts;
    return {begin + start, size * (part + 1) / parts - start};
  }
};

}  // namespace tilefuse
