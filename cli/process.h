#pragma once

#include <cstdint>
#include <fstream>
#include <string>

namespace tilefuse::cli {

// getrusage would not do: across exec it keeps the peak of the process that started this one.
inline int64_t peak_memory_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kilobytes;
  }
  return kilobytes * 1024;
}

}  // namespace tilefuse::cli
