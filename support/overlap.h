#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <utility>

namespace tilefuse {

// Whether they have a byte in common.
inline bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return std::less()(std::max(a.data(), b.data(), std::less()),
                     std::min(a.data() + a.size(), b.data() + b.size(), std::less()));
}

struct Region {
  std::span<const std::byte> bytes;
  size_t number;
  bool is_written;
};

// The numbers of a written region and of another that overlaps it, if there are such. Sorts the regions.
inline std::optional<std::pair<size_t, size_t>> find_clash(std::span<Region> regions) {
  std::ranges::sort(regions, std::less(), [](const Region& region) { return region.bytes.data(); });
  const auto end_of = [](const Region* region) { return region->bytes.data() + region->bytes.size(); };
  // Of the regions so far, the one that reaches furthest. No written one can hide behind it without a clash.
  const Region* furthest = nullptr;
  for (const Region& region : regions) {
    if (furthest && (furthest->is_written || region.is_written) && overlap(furthest->bytes, region.bytes))
      return region.is_written ? std::pair(region.number, furthest->number)
                               : std::pair(furthest->number, region.number);
    if (!region.bytes.empty() && (!furthest || std::less()(end_of(furthest), end_of(&region))))
      furthest = &region;
  }
  return std::nullopt;
}

}  // namespace tilefuse
