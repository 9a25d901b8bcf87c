// Small GPUs in the host's memory. A stream does each thing at once, or notes it while a graph is captured.
#include "backend/cuda/driver/gpu.h"

#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <mutex>
#include <vector>

#include "support/error.h"
#include "support/launcher.h"
#include "tests/cuda/emulator/memory.h"
#include "tests/cuda/emulator/streams.h"
#include "tests/cuda/emulator/threads.h"

namespace tilefuse::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using Work = std::vector<std::function<void()>>;

constexpr int kGpus = 3;
constexpr int64_t kMemoryBytes = int64_t{4} << 30;

thread_local Work* capturing = nullptr;

struct Allocation {
  int ordinal;
  int64_t bytes;
  std::weak_ptr<std::byte> memory;
};

std::mutex mutex;
std::map<const std::byte*, Allocation> allocations;

// Where the processor has protection keys, only a stream's work can touch a GPU's memory. Threads start with
// no access to a key.
int memory_key() {
  static const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return key;
}

void hide_from_host(std::byte* memory, int64_t bytes) {
  const auto skipped = static_cast<int64_t>(reinterpret_cast<uintptr_t>(memory) % getpagesize());
  if (memory_key() >= 0)
    pkey_mprotect(memory - skipped, skipped + bytes, PROT_READ | PROT_WRITE, memory_key());
}

class OnDevice {
 public:
  OnDevice() { set_rights(0); }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() { set_rights(PKEY_DISABLE_ACCESS); }

 private:
  static void set_rights(unsigned rights) {
    if (memory_key() >= 0) pkey_set(memory_key(), rights);
  }
};

}  // namespace

void emulator::enqueue(std::function<void()> work) {
  if (capturing) return capturing->push_back(std::move(work));
  const OnDevice access;
  work();
}

Gpu::Scope::Scope(const Gpu& /*gpu*/) {}

// So up to three threads go by NCCL, and more by the host. So do processes, which this NCCL cannot connect.
Gpu Gpu::for_rank(int rank) {
  const int ordinal = is_under_pmix_launcher() ? 0 : rank % kGpus;
  return {ordinal, "emulator", std::to_string(ordinal), 90, 4, 99 << 10};
}

Memory Gpu::allocate(int64_t bytes) const {
  if (bytes > kMemoryBytes)
    fail(ErrorKind::kOutOfMemory, "cannot allocate {} bytes on GPU {}, the {}", bytes, ordinal, name);
  Memory memory = emulator::allocate_poisoned(bytes, 256);
  hide_from_host(memory.get(), bytes);
  const std::scoped_lock lock(mutex);
  std::erase_if(allocations, [](const auto& entry) { return entry.second.memory.expired(); });
  allocations[memory.get()] = {ordinal, bytes, memory};
  return memory;
}

Memory Gpu::allocate_pinned(int64_t bytes) const { return emulator::allocate_poisoned(bytes, 16); }

int64_t Gpu::free_bytes() const {
  const std::scoped_lock lock(mutex);
  int64_t free = kMemoryBytes;
  for (const auto& [address, allocation] : allocations)
    free -= allocation.ordinal == ordinal && !allocation.memory.expired() ? allocation.bytes : 0;
  return std::max<int64_t>(free, 0);
}

std::optional<int> Gpu::holder_of(const std::byte* address) {
  const std::scoped_lock lock(mutex);
  auto entry = allocations.upper_bound(address);
  if (entry-- == allocations.begin()) return std::nullopt;
  const auto& [start, allocation] = *entry;
  const bool holds = address < start + allocation.bytes && !allocation.memory.expired();
  return holds ? std::optional(allocation.ordinal) : std::nullopt;
}

Event::Event(bool /*is_timed*/) : handle_(std::make_shared<Clock::time_point>()) {}

double Event::seconds_since(const Event& earlier) const {
  const auto time_of = [](const Event& event) {
    return *static_cast<Clock::time_point*>(event.handle_.get());
  };
  return std::chrono::duration<double>(time_of(*this) - time_of(earlier)).count();
}

Stream::Stream(const Gpu& gpu, bool /*is_urgent*/) : gpu_(gpu) {}

void Stream::launch(const Entry& entry, const Grid& grid, const void* arguments) const {
  if (grid.blocks < 1 || grid.threads > kMostThreads || grid.shared_bytes > gpu_.shared_bytes)
    fail(ErrorKind::kDevice, "a GPU would refuse this grid");
  emulator::enqueue([=] { emulator::run_grid(entry, grid, arguments); });
}

void Stream::copy(std::byte* to, const std::byte* from, int64_t bytes) const {
  emulator::enqueue([=] { std::copy_n(from, bytes, to); });
}

void Stream::record(const Event& event) const {
  *static_cast<Clock::time_point*>(event.handle_.get()) = Clock::now();
}
void Stream::wait_for(const Event& /*event*/) const {}

Graph Stream::capture(const std::function<void()>& enqueue) const {
  const auto work = std::make_shared<Work>();
  const std::unique_ptr<Work, void (*)(Work*)> scope(capturing = work.get(),
                                                     [](Work*) { capturing = nullptr; });
  enqueue();
  return work;
}

void Stream::replay(const Graph& graph) const {
  const OnDevice access;
  for (const std::function<void()>& work : *static_cast<const Work*>(graph.get())) work();
}

bool Stream::is_idle() const { return true; }

void Stream::finish() const {
  if (capturing) fail(ErrorKind::kDevice, "a stream that is being captured cannot be waited for");
}

}  // namespace tilefuse::cuda
