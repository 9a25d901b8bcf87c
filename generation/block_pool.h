#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

namespace tilefuse::generation {

// Which blocks of the cache are free. The lowest go first, since a block takes memory once it has been used.
class BlockPool {
 public:
  explicit BlockPool(int64_t blocks) : blocks_(blocks) {}

  int64_t available() const { return blocks_ - never_taken_ + std::ssize(returned_); }
  // That many must be available.
  std::vector<int64_t> take(int64_t count);
  void give_back(std::span<const int64_t> blocks) { returned_.insert(blocks.begin(), blocks.end()); }

  void note_written(int64_t block);
  int64_t written() const { return written_; }

 private:
  int64_t blocks_;
  int64_t never_taken_ = 0;  // The first of them.
  std::set<int64_t> returned_;
  std::vector<bool> is_written_;
  int64_t written_ = 0;
};

}  // namespace tilefuse::generation
