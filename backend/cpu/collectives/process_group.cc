// An all-reduce takes one of two ways, with the same bits. Either each rank sends all that it has to every
// other, and combines it all. Or each combines only its share, and a second round passes the results on.
#include "backend/cpu/collectives/process_group.h"

#include <algorithm>

#include "backend/cpu/collectives/combine.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

// The most bytes that are sent in all to save the second round: about what its latency is worth.
constexpr int64_t kMostForOneRound = 32 << 10;

}  // namespace

ProcessGroup::ProcessGroup(std::shared_ptr<runtime::Communicator> communicator, uint64_t plan_checksum,
                           const InstructionSet& simd)
    : communicator_(std::move(communicator)),
      plan_checksum_(plan_checksum),
      simd_(simd),
      transfers_(world().size),
      parts_(world().size) {}

runtime::Stream& ProcessGroup::queue() {
  // It does not poll for work, since it shares its core with the compute queue.
  return queue_ ? *queue_ : queue_.emplace(std::chrono::microseconds(0));
}

// Two ranks send the same amount either way, so between hosts they only save a round trip.
bool ProcessGroup::sends_whole(int64_t bytes) const {
  return (world().size == 2 && world().spans_hosts) || bytes <= kMostForOneRound / (world().size - 1);
}

int64_t ProcessGroup::inbox_bytes(ElementType type, int64_t count) const {
  if (world().size == 1) return 0;
  return std::max(kMostForOneRound, ir::bytes_of(type, count + world().size));
}

void ProcessGroup::all_reduce(const Collective& collective, ir::Reduction reduction,
                              const ir::TensorView& own, std::byte* result, std::byte* inbox) {
  const auto [rank, size] = std::pair(world().rank, world().size);
  const int64_t element_bytes = ir::bytes_of(own.type);
  const Range all{0, own.count()};
  if (size == 1) {
    if (result != own.data) std::copy_n(own.data, all.size * element_bytes, result);
    return;
  }
  const bool is_whole = sends_whole(all.size * element_bytes);
  const auto share_of = [&](int peer, std::byte* array) {
    const Range share = is_whole ? all : all.share(peer, size);
    return std::span(array + share.begin * element_bytes, share.size * element_bytes);
  };

  const std::span<std::byte> mine = share_of(rank, own.data);
  for (int peer = 0; peer < size; ++peer) {
    parts_[peer] = peer == rank ? mine.data() : inbox;
    transfers_[peer] = {share_of(peer, own.data), {inbox, mine.size()}};
    if (peer != rank) inbox += mine.size();
  }
  communicator_->exchange(collective.handshake, transfers_, collective.place, collective.idle);
  const std::span<std::byte> combined = share_of(rank, result);
  combine(reduction, own.type, parts_, std::ssize(mine) / element_bytes, combined.data(), simd_);
  if (is_whole) return;

  for (int peer = 0; peer < size; ++peer) transfers_[peer] = {combined, share_of(peer, result)};
  communicator_->exchange(collective.handshake, transfers_, collective.place, collective.idle);
}

void ProcessGroup::all_gather(const Collective& collective, std::span<const std::byte> own,
                              std::span<const std::span<std::byte>> parts) {
  for (int peer = 0; peer < world().size; ++peer) transfers_[peer] = {own, parts[peer]};
  communicator_->exchange(collective.handshake, transfers_, collective.place, collective.idle);
}

}  // namespace tilefuse::cpu
