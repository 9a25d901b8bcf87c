// The data caches that one core can count on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace tilefuse::cpu {

int64_t l1_cache_bytes();
int64_t l2_cache_bytes();

// A core's share of that level, from its `cache` folder in sysfs.
std::optional<int64_t> listed_cache_bytes(const std::filesystem::path& folder, int level);

}  // namespace tilefuse::cpu
