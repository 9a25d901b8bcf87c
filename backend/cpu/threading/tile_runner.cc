#include "backend/cpu/threading/tile_runner.h"

#include "support/error.h"

namespace tilefuse::cpu {
namespace {

float* reserve_floats(GrowingBuffer& buffer, int64_t count) {
  return reinterpret_cast<float*>(buffer.reserve(count * static_cast<int64_t>(sizeof(float))));
}

}  // namespace

void TileRunner::reserve(const Work& work) {
  workspace_ = reserve_floats(workspace_memory_, work.workspace_floats);
  const int64_t members = std::min(std::ranges::max(work.tiles), std::ssize(shares_));
  for (Share& share : std::span(shares_).first(members))
    share.scratch = reserve_floats(share.scratch_memory, work.scratch_floats);
}

void TileRunner::run_tiles(const TiledKernel& kernel, size_t phase, int64_t count, const auto& tile_at,
                           const runtime::Tracer& tracer) {
  if (count == 0) return;
  const int64_t members = std::min(count, std::ssize(shares_));
  for (int64_t member = 0; member < members; ++member) {
    shares_[member].next.store(count * member / members, std::memory_order_relaxed);
    shares_[member].end = count * (member + 1) / members;
  }
  // A member that has finished its share helps with the others', so none waits for one that is absent.
  const auto work = [&](int64_t member) {
    tracer.record(runtime::Trace::kFirstThread + static_cast<int>(member), [&] {
      for (int64_t turn = 0; turn < members; ++turn) {
        Share& owner = shares_[(member + turn) % members];
        for (int64_t i = 0; (i = owner.next.fetch_add(1, std::memory_order_relaxed)) < owner.end;)
          kernel.run({phase, tile_at(i), shares_[member].scratch, workspace_});
      }
    });
  };
  with_context([&] { return ir::describe(kernel.step().nodes); },
               [&] { pool_.run(members, std::cref(work)); });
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
