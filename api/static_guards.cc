// The guards of the libraries' function-local statics, which the linker's --wrap puts in place of the C++
// runtime's. With those, a child that is forked while another thread initializes a static waits for that
// thread for ever. With these it initializes the static itself.
#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

#include "support/forks.h"

namespace {

// The Itanium C++ ABI gives a guard 64 bits, of which compiled code reads only the first byte.
struct Guard {
  std::atomic<bool> is_initialized;
  std::atomic<uint32_t> holder;  // The fork generation of the thread that is initializing, or 0.
};
static_assert(sizeof(Guard) == sizeof(uint64_t));

// Registering a static's destructor takes a lock of glibc's that a child would inherit, so a fork waits for
// it.
std::mutex registration_mutex;
[[gnu::constructor]] void make_forks_wait_for_registration() {
  const auto unlock = [] { registration_mutex.unlock(); };
  pthread_atfork([] { registration_mutex.lock(); }, unlock, unlock);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier, misc-use-internal-linkage)
extern "C" {

// Whether the caller is to initialize the static, and then call one of the other two.
int __wrap___cxa_guard_acquire(void* word) {
  auto& [is_initialized, holder] = *static_cast<Guard*>(word);
  const uint32_t generation = tilefuse::fork_generation();
  while (holder.exchange(generation) == generation) std::this_thread::yield();
  if (!is_initialized) return 1;
  holder = 0;
  return 0;
}

void __wrap___cxa_guard_release(void* word) {
  auto& [is_initialized, holder] = *static_cast<Guard*>(word);
  is_initialized = true;
  holder = 0;
}

void __wrap___cxa_guard_abort(void* word) { static_cast<Guard*>(word)->holder = 0; }

int __real___cxa_atexit(void (*destroy)(void*), void* object, void* library);
int __wrap___cxa_atexit(void (*destroy)(void*), void* object, void* library) {
  const std::scoped_lock lock(registration_mutex);
  return __real___cxa_atexit(destroy, object, library);
}
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier, misc-use-internal-linkage)
