#include "backend/cpu/threading/tile_runner.h"

#include "support/error.h"

namespace tilefuse::cpu {
namespace {

float* reserve_floats(GrowingBuffer& buffer, int64_t count) {
  return reinterpret_cast<float*>(buffer.reserve(count * kFloatBytes));
}

}  // namespace

TileRunner::TileRunner(int threads)
    : queues_(threads), workers_(threads), pool_(threads, [this, threads](int64_t thread) {
        workers_[thread].prefetcher.fetch_some(thread, threads);
      }) {}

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

void TileRunner::run_tiles(const TiledKernel& kernel, size_t phase, int64_t count, const auto& tile_at,
                           const runtime::Tracer& tracer) {
  if (count == 0) return;
  const int64_t threads = std::min(count, std::ssize(queues_));
  for (int64_t thread = 0; thread < threads; ++thread) {
    queues_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
    queues_[thread].end = count * (thread + 1) / threads;
  }
  const bool reads_weights = phase == kernel.work().phase_of_weights;
  const TiledKernel* upcoming = upcoming_;
  // A thread that has emptied its queue helps with the others', so none waits for one that is absent.
  const auto work = [&](int64_t thread) {
    Worker& worker = workers_[thread];
    if (reads_weights) worker.prefetcher.aim_at(upcoming);
    tracer.record(runtime::Trace::kFirstThread + static_cast<int>(thread), [&] {
      for (int64_t turn = 0; turn < threads; ++turn) {
        TileQueue& owner = queues_[(thread + turn) % threads];
        // Many threads can read a line at once, but must take turns to write it.
        if (turn > 0 && owner.next.load(std::memory_order_relaxed) >= owner.end) continue;
        for (int64_t i = 0; (i = owner.next.fetch_add(1, std::memory_order_relaxed)) < owner.end;)
          kernel.run({phase, tile_at(i), worker.scratch, workspace_});
      }
    });
  };
  with_context([&] { return ir::describe(kernel.step().nodes); },
               [&] { pool_.run(threads, std::cref(work)); });
}

void TileRunner::run(const TiledKernel& kernel, const runtime::Tracer& tracer) {
  for (size_t phase = 0; phase < Work::kPhases; ++phase)
    run_tiles(kernel, phase, kernel.work().tiles[phase], std::identity(), tracer);
}

void TileRunner::run(const TiledKernel& kernel, size_t phase, std::span<const int64_t> tiles,
                     const runtime::Tracer& tracer) {
  run_tiles(kernel, phase, std::ssize(tiles), [&](int64_t i) { return tiles[i]; }, tracer);
}

}  // namespace tilefuse::cpu
