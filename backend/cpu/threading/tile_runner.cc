#include "backend/cpu/threading/tile_runner.h"

#include "support/error.h"

namespace tilefuse::cpu {
namespace {

float* reserve_floats(GrowingBuffer& buffer, int64_t count) {
  return reinterpret_cast<float*>(buffer.reserve(count * kFloatBytes));
}

}  // namespace

TileRunner::TileRunner(int threads)
    : queues_(threads),
      workers_(threads),
      pool_(
          threads, [this](int64_t thread) { work(thread); },
          [this, threads](int64_t thread) { workers_[thread].prefetcher.fetch_some(thread, threads); }) {}

void TileRunner::enter(const std::function<void()>& body) {
  for (Worker& worker : workers_) worker.prefetcher.aim_at(nullptr);
  pool_.enter(body);
}

void TileRunner::reserve(const Work& work) {
  workspace_ = reserve_floats(workspace_memory_, work.workspace_floats);
  const int64_t threads = std::min(std::ranges::max(work.tiles), std::ssize(queues_));
  for (Worker& worker : std::span(workers_).first(threads))
    worker.scratch = reserve_floats(worker.scratch_memory, work.scratch_floats);
}

void TileRunner::run_tiles(const TiledKernel& kernel, size_t phase, const int64_t* tiles, int64_t count,
                           const runtime::Tracer& tracer) {
  if (count == 0) return;
  const int64_t threads = std::min(count, std::ssize(queues_));
  for (int64_t thread = 0; thread < threads; ++thread) {
    queues_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
    queues_[thread].end = count * (thread + 1) / threads;
    queues_[thread].phase = {&kernel, phase, tiles, threads, upcoming_, tracer.trace ? &tracer : nullptr};
  }
  with_context([&] { return ir::describe(kernel.step().nodes); }, [&] { pool_.run(threads); });
}

// A thread that has emptied its queue helps with the others', so none waits for one that is absent.
void TileRunner::work(int64_t thread) {
  const Phase phase = queues_[thread].phase;
  Worker& worker = workers_[thread];
  if (phase.number == phase.kernel->work().phase_of_weights) worker.prefetcher.aim_at(phase.upcoming);
  const runtime::Tracer tracer = phase.tracer ? *phase.tracer : runtime::Tracer();
  tracer.record(runtime::Trace::kFirstThread + static_cast<int>(thread), [&] {
    for (int64_t turn = 0; turn < phase.threads; ++turn) {
      TileQueue& owner = queues_[(thread + turn) % phase.threads];
      // Many threads can read a line at once, but must take turns to write it.
      while (owner.next.load(std::memory_order_relaxed) < owner.end) {
        const int64_t i = owner.next.fetch_add(1, std::memory_order_relaxed);
        if (i < owner.end)
          phase.kernel->run({phase.number, phase.tiles ? phase.tiles[i] : i, worker.scratch, workspace_});
      }
    }
  });
}

void TileRunner::run(const TiledKernel& kernel, const runtime::Tracer& tracer) {
  for (size_t phase = 0; phase < Work::kPhases; ++phase)
    run_tiles(kernel, phase, nullptr, kernel.work().tiles[phase], tracer);
}

void TileRunner::run(const TiledKernel& kernel, size_t phase, std::span<const int64_t> tiles,
                     const runtime::Tracer& tracer) {
  run_tiles(kernel, phase, tiles.data(), std::ssize(tiles), tracer);
}

}  // namespace tilefuse::cpu
