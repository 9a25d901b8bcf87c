#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "support/memory.h"

namespace tilefuse::cuda::emulator {

// Memory that reads as NaN, and ends as near as its alignment allows to a page that cannot be touched.
inline std::shared_ptr<std::byte> allocate_guarded(int64_t bytes, int64_t alignment) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t usable = round_up(bytes, page);
  std::shared_ptr<std::byte> pages = reserve_pages(usable + page);
  std::memset(pages.get(), 0xFF, std::min<int64_t>(usable, 4 << 20));
  mprotect(pages.get() + usable, page, PROT_NONE);
  std::byte* const start = pages.get() + usable - round_up(bytes, alignment);
  return {std::move(pages), start};
}

}  // namespace tilefuse::cuda::emulator
