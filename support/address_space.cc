#include "support/address_space.h"

#include <sys/mman.h>

#include "support/error.h"

namespace tilefuse {

std::shared_ptr<std::byte> reserve_addresses(int64_t size) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t whole = size + kHugePage;
  void* mapping = mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) fail(ErrorKind::kOutOfMemory, "cannot reserve {} bytes", size);
  madvise(mapping, whole, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage,
          [mapping, whole](std::byte*) { munmap(mapping, whole); }};
}

void commit_memory(std::span<std::byte> addresses) {
  if (mprotect(addresses.data(), addresses.size(), PROT_READ | PROT_WRITE) != 0)
    fail(ErrorKind::kOutOfMemory, "cannot allocate {} more bytes", addresses.size());
}

}  // namespace tilefuse
