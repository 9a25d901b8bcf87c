#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>

namespace tilefuse {

// Whether they have a byte in common.
inline bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return std::less()(std::max(a.data(), b.data(), std::less()),
                     std::min(a.data() + a.size(), b.data() + b.size(), std::less()));
}

}  // namespace tilefuse
