#include "backend/cpu/caches.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <string>

namespace tilefuse::cpu {
namespace {

template <class T>
T first_in(const std::filesystem::path& path) {
  T value{};
  std::ifstream(path) >> value;
  return value;
}

// A mask is words of 32 bits in hexadecimal, with commas between them.
int cores_in_mask(const std::filesystem::path& path) {
  std::ifstream file(path);
  int cores = 0;
  for (uint32_t word = 0; file >> std::hex >> word; file.ignore()) cores += std::popcount(word);
  return cores;
}

// glibc knows only x86's caches, and Linux only those that the firmware describes.
int64_t cache_bytes(int level, int sysconf_name, int64_t typical_bytes) {
  if (const int64_t bytes = sysconf(sysconf_name); bytes > 0) return bytes;
  return listed_cache_bytes("/sys/devices/system/cpu/cpu0/cache", level).value_or(typical_bytes);
}

}  // namespace

int64_t l1_cache_bytes() {
  static const int64_t bytes = cache_bytes(1, _SC_LEVEL1_DCACHE_SIZE, 32 << 10);
  return bytes;
}

int64_t l2_cache_bytes() {
  static const int64_t bytes = cache_bytes(2, _SC_LEVEL2_CACHE_SIZE, 512 << 10);
  return bytes;
}

std::optional<int64_t> listed_cache_bytes(const std::filesystem::path& folder, int level) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::filesystem::path& cache = entry.path();
    const auto kilobytes = first_in<int64_t>(cache / "size");
    if (kilobytes > 0 && first_in<int>(cache / "level") == level &&
        first_in<std::string>(cache / "type") != "Instruction")
      return (kilobytes << 10) / std::max(cores_in_mask(cache / "shared_cpu_map"), 1);
  }
  return std::nullopt;
}

}  // namespace tilefuse::cpu
