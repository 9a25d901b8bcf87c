#include "support/free_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

namespace tilefuse {
namespace {

// The number after this word of a file, or without one at its start.
std::optional<int64_t> number_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

int64_t free_memory_bytes() {
  constexpr int64_t kKilobyte = 1024;
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t bytes =
      number_in("/proc/meminfo", "MemAvailable:").value_or(sysconf(_SC_AVPHYS_PAGES) * page / kKilobyte) *
      kKilobyte;
  // Versions 2 and 1 of cgroups. Cached files do not count, since they give way.
  if (const std::optional<int64_t> limit = number_in("/sys/fs/cgroup/memory.max"))
    bytes = std::min(bytes, *limit - number_in("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  if (const std::optional<int64_t> limit = number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    bytes = std::min(bytes, *limit - number_in("/sys/fs/cgroup/memory/memory.stat", "total_rss").value_or(0));
  if (rlimit addresses{}; getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur < INT64_MAX)
    bytes = std::min(
        bytes, static_cast<int64_t>(addresses.rlim_cur) - number_in("/proc/self/statm").value_or(0) * page);
  return std::max<int64_t>(bytes, 0);
}

}  // namespace tilefuse
