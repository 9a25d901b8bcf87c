#include "backend/cpu/queue.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <chrono>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "support/error.h"

namespace tilefuse::cpu {
namespace {

float* reserve_floats(GrowingBuffer& buffer, int64_t count) {
  return reinterpret_cast<float*>(buffer.reserve(count * static_cast<int64_t>(sizeof(float))));
}

class TbbQueue final : public runtime::Queue {
 public:
  // TBB would print a warning if asked for more threads than there are cores.
  TbbQueue(const Primitives& simd, int threads)
      : simd_(simd), workers_(threads), arena_(std::min(threads, available_threads())) {}

  std::unique_ptr<runtime::Kernel> load(const runtime::Plan& plan, const runtime::Step& step) override {
    const KernelContext context{plan, step, simd_, static_cast<int>(workers_.size())};
    KernelPointer tuned = make_tuned_kernel(context);
    return tuned ? std::move(tuned) : make_plain_kernel(context);
  }

  void run(std::span<const std::unique_ptr<runtime::Kernel>> kernels, std::span<double> seconds) override {
    const auto run_all = [&] {
      using Clock = std::chrono::steady_clock;
      for (size_t i = 0; i < kernels.size(); ++i) {
        const auto& kernel = static_cast<const TiledKernel&>(*kernels[i]);
        const Clock::time_point start = seconds.empty() ? Clock::time_point() : Clock::now();
        with_context([&] { return ir::describe(kernel.step().nodes); }, [&] { run_step(kernel); });
        if (!seconds.empty()) seconds[i] += std::chrono::duration<double>(Clock::now() - start).count();
      }
    };
    workers_.size() == 1 ? run_all() : arena_.execute(run_all);
  }

 private:
  // One task's share of a phase. Its tiles are consecutive, so that what one leaves in the cache or
  // prefetches serves the next.
  struct alignas(kAlignment) Worker {
    std::atomic<int64_t> next_tile;
    int64_t end_tile = 0;
    GrowingBuffer scratch_memory;
    float* scratch = nullptr;
  };

  void run_step(const TiledKernel& kernel) {
    const Work& work = kernel.work();
    float* workspace = reserve_floats(workspace_, work.workspace_floats);
    for (size_t phase = 0; phase < work.tiles.size(); ++phase) {
      const int64_t tiles = work.tiles[phase];
      if (tiles == 0) continue;
      const int64_t tasks = std::min(tiles, std::ssize(workers_));
      for (int64_t task = 0; task < tasks; ++task) {
        workers_[task].next_tile.store(tiles * task / tasks, std::memory_order_relaxed);
        workers_[task].end_tile = tiles * (task + 1) / tasks;
        workers_[task].scratch = reserve_floats(workers_[task].scratch_memory, work.scratch_floats);
      }
      // A task that has finished its share helps with the others', so none waits for a thread that TBB
      // sends late or never.
      const auto run_task = [&](int64_t task) {
        Tile tile{phase, 0, workers_[task].scratch, workspace};
        for (int64_t turn = 0; turn < tasks; ++turn) {
          Worker& owner = workers_[(task + turn) % tasks];
          while ((tile.index = owner.next_tile.fetch_add(1, std::memory_order_relaxed)) < owner.end_tile)
            kernel.run(tile);
        }
      };
      tasks == 1 ? run_task(0) : tbb::parallel_for(int64_t{0}, tasks, run_task, tbb::simple_partitioner());
    }
  }

  const Primitives& simd_;
  std::vector<Worker> workers_;
  GrowingBuffer workspace_;
  tbb::task_arena arena_;
};

}  // namespace

int available_threads() { return tbb::info::default_concurrency(); }

std::unique_ptr<runtime::Queue> make_queue(const Primitives& simd, int threads) {
  return std::make_unique<TbbQueue>(simd, threads);
}

}  // namespace tilefuse::cpu
