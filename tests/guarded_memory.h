#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace tilefuse::test {

// Zeros that end as near as their alignment allows to a page that cannot be touched.
inline std::shared_ptr<std::byte> allocate_guarded(int64_t bytes, int64_t alignment) {
  constexpr int64_t kPage = 1 << 16;  // The largest of any system's.
  const int64_t usable = (bytes / kPage + 1) * kPage;
  void* mapping = mmap(nullptr, usable + kPage, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  std::byte* guard = static_cast<std::byte*>(mapping) + usable;
  mprotect(guard, kPage, PROT_NONE);
  return {guard - (bytes + alignment - 1) / alignment * alignment,
          [=](std::byte*) { munmap(mapping, usable + kPage); }};
}

}  // namespace tilefuse::test
