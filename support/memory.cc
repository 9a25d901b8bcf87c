#include "support/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "support/error.h"

namespace tilefuse {

std::shared_ptr<std::byte> allocate_bytes(int64_t size) {
  // Huge pages spare large tensors most of their page faults and TLB misses.
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = size >= kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePage : kAlignment, std::max<int64_t>(size, 1)) != 0) {
    fail(ErrorKind::kOutOfMemory, "cannot allocate {} bytes", size);
  }
  if (huge) madvise(memory, size, MADV_HUGEPAGE);  // Its last part keeps small ones, which waste nothing.
  return {static_cast<std::byte*>(memory), std::free};
}

std::shared_ptr<std::byte> reserve_pages(int64_t size) {
  const int64_t whole = std::max<int64_t>(size, 1);
  void* memory =
      mmap(nullptr, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail(ErrorKind::kOutOfMemory, "cannot reserve {} bytes", size);
  madvise(memory, whole, MADV_NOHUGEPAGE);
  return {static_cast<std::byte*>(memory), [whole](std::byte* pages) { munmap(pages, whole); }};
}

}  // namespace tilefuse
