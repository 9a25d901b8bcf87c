#include "backend/cpu/workers.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include "support/error.h"

namespace tilefuse::cpu {
namespace {

float* reserve_floats(GrowingBuffer& buffer, int64_t count) {
  return reinterpret_cast<float*>(buffer.reserve(count * static_cast<int64_t>(sizeof(float))));
}

}  // namespace

int available_threads() { return tbb::info::default_concurrency(); }

struct Workers::Arena : tbb::task_arena {
  using task_arena::task_arena;
};

// TBB would print a warning if asked for more threads than there are cores.
Workers::Workers(int threads) : shares_(threads) {
  if (threads == 1) return;
  arena_ = std::make_unique<Arena>(std::min(threads, available_threads()));
  arena_->initialize();
}

Workers::~Workers() = default;

void Workers::reserve(const Work& work) {
  workspace_ = reserve_floats(workspace_memory_, work.workspace_floats);
  const int64_t tasks = std::min(std::ranges::max(work.tiles), std::ssize(shares_));
  for (Share& share : std::span(shares_).first(tasks))
    share.scratch = reserve_floats(share.scratch_memory, work.scratch_floats);
}

void Workers::enter(const std::function<void()>& body) { arena_ ? arena_->execute(body) : body(); }

void Workers::run_tiles(const TiledKernel& kernel, size_t phase, int64_t count, const auto& tile_at,
                        const runtime::Tracer& tracer) {
  if (count == 0) return;
  const int64_t tasks = std::min(count, std::ssize(shares_));
  for (int64_t task = 0; task < tasks; ++task) {
    shares_[task].next.store(count * task / tasks, std::memory_order_relaxed);
    shares_[task].end = count * (task + 1) / tasks;
  }
  // A task that has finished its share helps with the others', so none waits for a thread that TBB sends
  // late or never.
  const auto run_task = [&](int64_t task) {
    const int thread = tracer.trace && arena_ ? tbb::this_task_arena::current_thread_index() : 0;
    tracer.record(runtime::Trace::kFirstThread + thread, [&] {
      for (int64_t turn = 0; turn < tasks; ++turn) {
        Share& owner = shares_[(task + turn) % tasks];
        for (int64_t i = 0; (i = owner.next.fetch_add(1, std::memory_order_relaxed)) < owner.end;)
          kernel.run({phase, tile_at(i), shares_[task].scratch, workspace_});
      }
    });
  };
  with_context([&] { return ir::describe(kernel.step().nodes); },
               [&] {
                 tasks == 1 ? run_task(0)
                            : tbb::parallel_for(int64_t{0}, tasks, run_task, tbb::simple_partitioner());
               });
}

void Workers::run(const TiledKernel& kernel, const runtime::Tracer& tracer) {
  for (size_t phase = 0; phase < Work::kPhases; ++phase)
    run_tiles(kernel, phase, kernel.work().tiles[phase], std::identity(), tracer);
}

void Workers::run(const TiledKernel& kernel, size_t phase, std::span<const int64_t> tiles,
                  const runtime::Tracer& tracer) {
  run_tiles(kernel, phase, std::ssize(tiles), [&](int64_t i) { return tiles[i]; }, tracer);
}

}  // namespace tilefuse::cpu
