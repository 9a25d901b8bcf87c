#include "generation/scheduling/state_manager.h"

#include <algorithm>
#include <ranges>

#include "support/memory.h"

namespace tilefuse::generation {
namespace {

// A snapshot is as large as hundreds of positions of a paged cache.
constexpr int64_t kIdleSnapshots = 16;

// The last go first, so that a prefix is evicted from its end.
void release_all(BlockPool& pool, std::span<const int64_t> blocks) {
  for (const int64_t block : std::views::reverse(blocks)) {
    if (block != kNoBlock) pool.release(block);
  }
}

void grow(BlockPool& pool, std::vector<int64_t>& blocks, int64_t count) {
  while (std::ssize(blocks) < count) blocks.push_back(pool.take());
}

int64_t share(BlockPool& pool, const Prefix& prefix) {
  const int64_t block = pool.find(prefix).value();
  pool.retain(block);
  return block;
}

}  // namespace

StateManager::StateManager(const StateLayout& layout)
    : layout_(layout),
      paged_(layout.blocks, layout.idle_blocks),
      windowed_(layout.blocks, layout.idle_blocks),
      recurrent_(layout.slots, kIdleSnapshots),
      written_once_(layout.blocks, 0) {}

const BlockPool& StateManager::pool(StateInfo::Kind kind) const {
  switch (kind) {
    case StateInfo::Kind::kPaged: return paged_;
    case StateInfo::Kind::kWindowed: return windowed_;
    case StateInfo::Kind::kRecurrent: return recurrent_;
    case StateInfo::Kind::kWrittenOnce: break;
  }
  return written_once_;
}

int64_t StateManager::blocks_for(int64_t positions) const { return ceil_div(positions, layout_.block_size); }

int64_t StateManager::window_start(int64_t position) const {
  return std::max<int64_t>(position + 1 - layout_.window, 0) / layout_.block_size;
}

void StateManager::extend_prefixes(Sequence& sequence, int64_t positions) {
  if (!layout_.reuses_prefixes) return;
  std::vector<std::shared_ptr<Prefix>>& prefixes = sequence.held.prefixes;
  const int64_t size = layout_.block_size;
  for (int64_t block = std::ssize(prefixes); block < positions / size; ++block) {
    Prefix& before = prefixes.empty() ? *roots_[sequence.held.is_long ? 1 : 0] : *prefixes.back();
    prefixes.push_back(before.extended(std::span(sequence.tokens).subspan(block * size, size)));
  }
}

int64_t StateManager::longest_hit(const Holdings& held, int64_t most_blocks) const {
  int64_t hit = 0;
  int64_t unbroken_from = 0;  // The windowed blocks from here on are cached.
  for (int64_t end = 1; end <= most_blocks; ++end) {
    const Prefix& prefix = *held.prefixes[end - 1];
    if (layout_.has_paged && !paged_.find(prefix)) break;
    if (!windowed_.find(prefix)) unbroken_from = end;
    const bool has_window = layout_.window == 0 || unbroken_from <= window_start(end * layout_.block_size);
    if (has_window && (layout_.slots == 0 || recurrent_.find(prefix))) hit = end;
  }
  return hit;
}

void StateManager::attach(Sequence& sequence) {
  Holdings& held = sequence.held;
  held.is_long = is_long(sequence.length);
  extend_prefixes(sequence, sequence.length - 1);
  if (held.prefixes.empty()) return;
  // Others refer to a prefix that was seen before. Here, only the list and the next prefix do.
  const auto is_new = [&](const auto& prefix) {
    return prefix.use_count() == (prefix == held.prefixes.back() ? 1 : 2);
  };
  const int64_t seen =
      std::ranges::find_if_not(std::views::reverse(held.prefixes), is_new).base() - held.prefixes.begin();
  held.checkpoints = {seen * layout_.block_size, std::ssize(held.prefixes) * layout_.block_size};

  const int64_t hit = longest_hit(held, sequence.first_logit / layout_.block_size);
  if (hit == 0) return;
  held.computed = hit * layout_.block_size;
  held.window_start = layout_.window > 0 ? window_start(held.computed) : 0;
  for (int64_t block = 0; block < hit; ++block) {
    const Prefix& prefix = *held.prefixes[block];
    if (layout_.has_paged) held.blocks.push_back(share(paged_, prefix));
    if (layout_.window > 0)
      held.window_blocks.push_back(block < held.window_start ? kNoBlock : share(windowed_, prefix));
  }
  if (layout_.slots > 0) held.state = share(recurrent_, *held.prefixes[hit - 1]);
}

bool StateManager::can_hold(const Sequence& sequence) const {
  const int64_t more = blocks_for(sequence.length) - sequence.held.computed / layout_.block_size;
  return !layout_.has_paged || more <= paged_.available();
}

bool StateManager::precedes(const Sequence& first, const Sequence& second) const {
  const auto& prefixes = second.held.prefixes;
  const int64_t shared = std::ranges::mismatch(prefixes, first.held.prefixes).in1 - prefixes.begin();
  const int64_t reusable = std::min(shared, second.first_logit / layout_.block_size) * layout_.block_size;
  return reusable > std::max(first.held.computed, second.held.computed);
}

int64_t StateManager::room_for_drafts(const Sequence& sequence) const {
  return layout_.restart_length == 0 || sequence.held.is_long ? INT64_MAX
                                                              : layout_.restart_length - sequence.length;
}

int64_t StateManager::reserve(Sequence& sequence, int64_t count) {
  Holdings& held = sequence.held;
  const auto limit_by = [&](const BlockPool& pool, const std::vector<int64_t>& blocks) {
    count = std::min(count, (std::ssize(blocks) + pool.available()) * layout_.block_size - held.computed);
  };
  if (layout_.has_paged) limit_by(paged_, held.blocks);
  if (layout_.window > 0) limit_by(windowed_, held.window_blocks);
  const int64_t source_blocks = layout_.has_written_once ? blocks_for(sequence.source_length) : 0;
  if (count == 0 || source_blocks > std::ssize(held.source_blocks) + written_once_.available()) return 0;
  if (layout_.slots > 0 && !reserve_slots(sequence, count)) return 0;

  if (layout_.has_paged) grow(paged_, held.blocks, blocks_for(held.computed + count));
  if (layout_.window > 0) grow(windowed_, held.window_blocks, blocks_for(held.computed + count));
  grow(written_once_, held.source_blocks, source_blocks);
  return count;
}

// Any draft may be the last to stand, so the state after each is kept.
bool StateManager::reserve_slots(Sequence& sequence, int64_t count) {
  Holdings& held = sequence.held;
  release_state_writes(held);
  const int64_t end = held.computed + count;
  const auto is_kept = [&](int64_t position) {
    return position >= std::min(end, sequence.length) || std::ranges::contains(held.checkpoints, position);
  };
  const auto positions = std::views::iota(held.computed + 1, end + 1);
  if (std::ranges::count_if(positions, is_kept) > recurrent_.available()) return false;
  for (const int64_t position : positions)
    held.state_writes.push_back(is_kept(position) ? recurrent_.take() : kNoBlock);
  return true;
}

void StateManager::release_state_writes(Holdings& held) {
  release_all(recurrent_, held.state_writes);
  held.state_writes.clear();
}

void StateManager::replace_slot(int64_t& slot, int64_t with) {
  if (with != kNoBlock) recurrent_.retain(with);
  if (slot != kNoBlock) recurrent_.release(slot);
  slot = with;
}

void StateManager::cache_checkpoint(const Holdings& held, int64_t position) {
  const int64_t end = position / layout_.block_size;
  if (end == 0 || !layout_.reuses_prefixes) return;
  for (int64_t block = window_start(position); layout_.window > 0 && block < end; ++block)
    windowed_.cache(held.window_blocks[block], held.prefixes[block]);
  if (held.snapshot_position == position) recurrent_.cache(held.snapshot, held.prefixes[end - 1]);
}

void StateManager::commit(Sequence& sequence, int64_t computed) {
  Holdings& held = sequence.held;
  const int64_t size = layout_.block_size;
  const int64_t before = std::exchange(held.computed, computed);
  extend_prefixes(sequence, computed);
  for (int64_t block = before / size; layout_.reuses_prefixes && block < computed / size; ++block) {
    const int64_t end = (block + 1) * size;
    if (layout_.has_paged) paged_.cache(held.blocks[block], held.prefixes[block]);
    if (const int64_t slot = layout_.slots > 0 ? held.state_writes[end - 1 - before] : kNoBlock;
        slot != kNoBlock) {
      replace_slot(held.snapshot, slot);
      held.snapshot_position = end;
    }
    if (std::ranges::contains(held.checkpoints, end)) cache_checkpoint(held, end);
  }
  if (layout_.slots > 0) replace_slot(held.state, held.state_writes[computed - 1 - before]);
  release_state_writes(held);
  for (; layout_.window > 0 && held.window_start < window_start(computed / size * size); ++held.window_start)
    windowed_.release(std::exchange(held.window_blocks[held.window_start], kNoBlock));
}

void StateManager::release(Sequence& sequence) {
  Holdings& held = sequence.held;
  cache_checkpoint(held, held.computed / layout_.block_size * layout_.block_size);
  // However long a conversation is, its next turn finds it.
  paged_.allow_idle(std::ssize(held.blocks));
  windowed_.allow_idle(2 * (std::ssize(held.window_blocks) - held.window_start));
  release_all(paged_, held.blocks);
  release_all(windowed_, held.window_blocks);
  release_all(written_once_, held.source_blocks);
  release_all(recurrent_, std::array{held.snapshot, held.state});
  release_state_writes(held);
  held = {};
}

}  // namespace tilefuse::generation
