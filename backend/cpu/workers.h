#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/cpu/tiled_kernel.h"
#include "runtime/trace.h"

namespace tilefuse::cpu {

// The cores that this process may use.
int available_threads();

// Runs the tiles of a phase as TBB tasks, in an arena of its own that the caller's thread joins.
class Workers {
 public:
  explicit Workers(int threads);
  ~Workers();

  int count() const { return static_cast<int>(shares_.size()); }

  // Makes room for this work, besides any that came before.
  void reserve(const Work& work);

  // Calls `body`, inside which kernels may be run.
  void enter(const std::function<void()>& body);
  // All phases.
  void run(const TiledKernel& kernel, const runtime::Tracer& tracer);
  // Some of the tiles of one phase.
  void run(const TiledKernel& kernel, size_t phase, std::span<const int64_t> tiles,
           const runtime::Tracer& tracer);

 private:
  struct Arena;

  // One task's part of a phase. Its tiles are consecutive, so that what one leaves in the cache or
  // prefetches serves the next.
  struct alignas(kAlignment) Share {
    std::atomic<int64_t> next;
    int64_t end = 0;
    GrowingBuffer scratch_memory;
    float* scratch = nullptr;
  };

  void run_tiles(const TiledKernel& kernel, size_t phase, int64_t count, const auto& tile_at,
                 const runtime::Tracer& tracer);

  std::vector<Share> shares_;
  GrowingBuffer workspace_memory_;
  float* workspace_ = nullptr;
  std::unique_ptr<Arena> arena_;
};

}  // namespace tilefuse::cpu
