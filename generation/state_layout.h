#pragma once

#include <cstdint>

namespace tilefuse::generation {

// The kinds of state that a model has, and the room that there is for them. Each kind has a pool of its own.
struct StateLayout {
  int64_t block_size = 1;
  int64_t blocks = 0;  // In each pool of blocks.
  bool has_paged = false;
  int64_t window = 0;  // The longest, if any state is windowed.
  int64_t slots = 0;   // If any is recurrent.
  bool has_written_once = false;
  int64_t restart_length = 0;
  bool reuses_prefixes = false;
  int64_t idle_blocks = 0;  // The most that are kept only for reuse, unless one sequence has had more.

  // The most positions that one sequence can have.
  int64_t positions() const {
    // A window need not start with a block, and is kept as it was at the end of the last whole one.
    const bool is_bounded = has_paged || (window > 0 && blocks < window / block_size + 2);
    return is_bounded ? blocks * block_size : INT64_MAX;
  }
};

}  // namespace tilefuse::generation
