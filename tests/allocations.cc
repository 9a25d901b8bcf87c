#include "tests/allocations.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "support/memory.h"

namespace {

std::atomic<int64_t> count = 0;

}  // namespace

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
void* operator new(size_t size) {
  ++count;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
#endif

namespace tilefuse::test {

int64_t allocations() { return count; }

// Aligned memory shows up through the count of its owners.
TEST(Allocations, AreCountedForTensorsToo) {
  const int64_t before = allocations();
  allocate_bytes(100);
  EXPECT_EQ(allocations() > before, kCountsAllocations);
}

}  // namespace tilefuse::test
