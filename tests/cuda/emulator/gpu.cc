// Small GPUs in the host's memory. A stream does each thing at once, or notes it while a graph is captured.
#include "backend/cuda/driver/gpu.h"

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

std::mutex mutex;
std::map<const std::byte*, std::pair<int64_t, std::weak_ptr<std::byte>>> allocations;

}  // namespace

void emulator::enqueue(std::function<void()> work) {
  capturing ? capturing->push_back(std::move(work)) : work();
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
  const std::scoped_lock lock(mutex);
  std::erase_if(allocations, [](const auto& entry) { return entry.second.second.expired(); });
  allocations[memory.get()] = {bytes, memory};
  return memory;
}

Memory Gpu::allocate_pinned(int64_t bytes) const { return emulator::allocate_poisoned(bytes, 16); }

bool Gpu::holds(const std::byte* address) const {
  const std::scoped_lock lock(mutex);
  auto entry = allocations.upper_bound(address);
  if (entry-- == allocations.begin()) return false;
  return address < entry->first + entry->second.first && !entry->second.second.expired();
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
  for (const std::function<void()>& work : *static_cast<const Work*>(graph.get())) work();
}

bool Stream::is_idle() const { return true; }

void Stream::finish() const {
  if (capturing) fail(ErrorKind::kDevice, "a stream that is being captured cannot be waited for");
}

}  // namespace tilefuse::cuda
