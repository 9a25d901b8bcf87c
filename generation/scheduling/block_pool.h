#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "generation/scheduling/prefix.h"

namespace tilefuse::generation {

// Counts the references to each block of one kind of state. A block that is cached under a prefix is idle
// once it has none, and is evicted when its room is needed, the least recently used first.
class BlockPool {
 public:
  BlockPool(int64_t blocks, int64_t most_idle) : size_(blocks), most_idle_(most_idle) {}

  int64_t in_use() const { return touched() - std::ssize(free_) - std::ssize(idle_); }
  int64_t available() const { return size_ - in_use(); }
  // Those that have ever been taken. The lowest free block goes first, since one takes memory once it is
  // used.
  int64_t touched() const { return std::ssize(blocks_); }

  // One must be available. It has one reference.
  int64_t take();
  void retain(int64_t block);
  void release(int64_t block);

  // Says that the block is complete, and holds the state for the end of this prefix.
  void cache(int64_t block, const std::shared_ptr<Prefix>& prefix);
  std::optional<int64_t> find(const Prefix& prefix) const;
  void allow_idle(int64_t blocks) { most_idle_ = std::max(most_idle_, blocks); }

 private:
  struct Block {
    int64_t references = 0;
    std::shared_ptr<Prefix> prefix;
    std::list<int64_t>::iterator place;  // In `idle_`, while it is there.
  };

  void evict();

  int64_t size_;
  int64_t most_idle_;
  std::vector<Block> blocks_;
  std::set<int64_t> free_;
  std::list<int64_t> idle_;
  std::unordered_map<const Prefix*, int64_t> cached_;
};

}  // namespace tilefuse::generation
