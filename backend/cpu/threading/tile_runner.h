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
  // All phases.
  void run(const TiledKernel& kernel, const runtime::Tracer& tracer);
  // Some of the tiles of one phase.
  void run(const TiledKernel& kernel, size_t phase, std::span<const int64_t> tiles,
           const runtime::Tracer& tracer);

 private:
  // One thread's part of a phase. Its tiles are consecutive, so that what one leaves in the cache or
  // prefetches serves the next.
  struct alignas(kAlignment) TileQueue {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };
  // What only one thread uses.
  struct alignas(kAlignment) Worker {
    GrowingBuffer scratch_memory;
    float* scratch = nullptr;
    WeightPrefetcher prefetcher;
  };

  void run_tiles(const TiledKernel& kernel, size_t phase, int64_t count, const auto& tile_at,
                 const runtime::Tracer& tracer);

  std::vector<TileQueue> queues_;
  std::vector<Worker> workers_;
  const TiledKernel* upcoming_ = nullptr;
  GrowingBuffer workspace_memory_;
  float* workspace_ = nullptr;
  ThreadPool pool_;
};

}  // namespace tilefuse::cpu
