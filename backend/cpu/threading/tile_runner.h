#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backend/cpu/threading/thread_pool.h"
#include "backend/cpu/threading/weight_prefetcher.h"
#include "backend/cpu/tiled_kernel.h"
#include "runtime/trace.h"

namespace tilefuse::cpu {

// Shares out the tiles of a phase among the threads of a pool.
class TileRunner {
 public:
  explicit TileRunner(int threads);

  int count() const { return static_cast<int>(queues_.size()); }

  // Makes room for this work, besides any that came before.
  void reserve(const Work& work);

  // Calls `body`, inside which kernels may be run.
  void enter(const std::function<void()>& body);
  // Names the next kernel with weights after the one that is run next, or null. It must outlive `enter`.
  void expect(const TiledKernel* upcoming) { upcoming_ = upcoming; }
  // For the caller's thread while it waits for something else than the pool.
  void prefetch_some() { workers_.front().prefetcher.fetch_some(0, count()); }
  // All phases.
  void run(const TiledKernel& kernel, const runtime::Tracer& tracer);
  // Some of the tiles of one phase.
  void run(const TiledKernel& kernel, size_t phase, std::span<const int64_t> tiles,
           const runtime::Tracer& tracer);

 private:
  struct Phase {
    const TiledKernel* kernel;
    size_t number;
    const int64_t* tiles;  // If null, they count from 0.
    int64_t threads;
    const TiledKernel* upcoming;
    const runtime::Tracer* tracer;  // Null unless the run is traced.
  };
  // One thread's part of a phase. Its tiles are consecutive, so that what one leaves in the cache or
  // prefetches serves the next. Each line from another core delays a thread, so this holds all that it needs.
  struct alignas(kAlignment) TileQueue {
    std::atomic<int64_t> next;
    int64_t end = 0;
    Phase phase{};
  };
  static_assert(sizeof(TileQueue) == kAlignment);
  // What only one thread uses.
  struct alignas(kAlignment) Worker {
    GrowingBuffer scratch_memory;
    float* scratch = nullptr;
    WeightPrefetcher prefetcher;
  };

  void run_tiles(const TiledKernel& kernel, size_t phase, const int64_t* tiles, int64_t count,
                 const runtime::Tracer& tracer);
  void work(int64_t thread);

  std::vector<TileQueue> queues_;
  std::vector<Worker> workers_;
  GrowingBuffer workspace_memory_;
  float* workspace_ = nullptr;
  ThreadPool pool_;
  alignas(kAlignment) const TiledKernel* upcoming_ = nullptr;  // It changes, unlike what all threads read.
};

}  // namespace tilefuse::cpu
