#include "generation/block_pool.h"

namespace tilefuse::generation {

std::vector<int64_t> BlockPool::take(int64_t count) {
  std::vector<int64_t> blocks(count);
  for (int64_t& block : blocks)
    block = returned_.empty() ? never_taken_++ : returned_.extract(returned_.begin()).value();
  is_written_.resize(never_taken_);
  return blocks;
}

void BlockPool::note_written(int64_t block) {
  if (!is_written_[block]) ++written_;
  is_written_[block] = true;
}

}  // namespace tilefuse::generation
