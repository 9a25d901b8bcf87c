#include "generation/scheduling/block_pool.h"

namespace tilefuse::generation {

int64_t BlockPool::take() {
  if (free_.empty() && touched() == size_) evict();
  const int64_t block = free_.empty() ? touched() : free_.extract(free_.begin()).value();
  if (block == touched()) blocks_.emplace_back();
  blocks_[block].references = 1;
  return block;
}

void BlockPool::retain(int64_t block) {
  if (blocks_[block].references++ == 0) idle_.erase(blocks_[block].place);
}

void BlockPool::release(int64_t block) {
  Block& own = blocks_[block];
  if (--own.references > 0) return;
  if (!own.prefix) return static_cast<void>(free_.insert(block));
  own.place = idle_.insert(idle_.end(), block);
  if (std::ssize(idle_) > most_idle_) evict();
}

void BlockPool::evict() {
  const int64_t block = idle_.front();
  idle_.pop_front();
  cached_.erase(blocks_[block].prefix.get());
  blocks_[block].prefix.reset();
  free_.insert(block);
}

void BlockPool::cache(int64_t block, const std::shared_ptr<Prefix>& prefix) {
  if (cached_.try_emplace(prefix.get(), block).second) blocks_[block].prefix = prefix;
}

std::optional<int64_t> BlockPool::find(const Prefix& prefix) const {
  const auto found = cached_.find(&prefix);
  return found == cached_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace tilefuse::generation
