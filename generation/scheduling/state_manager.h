#pragma once

#include "generation/scheduling/block_pool.h"
#include "generation/scheduling/sequence.h"
#include "generation/state_layout.h"
#include "tilefuse/decoder_info.h"

namespace tilefuse::generation {

// Gives sequences their blocks and slots, and finds the prefixes that others have computed. It knows no
// tensor.
//
// Every whole paged block is cached. A window or a recurrent state would cost as much again at every block,
// so those are cached only at checkpoints: where a prompt leaves what was seen before, where it ends, and
// where its sequence does.
class StateManager {
 public:
  explicit StateManager(const StateLayout& layout);

  // Gives a sequence that holds nothing the longest prefix that is cached in every kind of state.
  void attach(Sequence& sequence);
  // Whether the pools have room for all the tokens that it has now.
  bool can_hold(const Sequence& sequence) const;
  // Whether `first` is yet to compute blocks that `second` could then reuse.
  bool precedes(const Sequence& first, const Sequence& second) const;
  // Whether it has grown past the restart length, and must be released and attached again.
  bool is_outgrown(const Sequence& sequence) const {
    return is_long(sequence.length) != sequence.held.is_long;
  }
  // The drafts that may follow its tokens, as far as the restart length goes.
  int64_t room_for_drafts(const Sequence& sequence) const;

  // Takes what its next `count` tokens need, or as many of them as there is room for. Gives their number.
  int64_t reserve(Sequence& sequence, int64_t count);
  // After a step, keeps the state up to this position. What drafts have written beyond it is forgotten.
  void commit(Sequence& sequence, int64_t computed);
  void release(Sequence& sequence);

  const BlockPool& pool(StateInfo::Kind kind) const;

 private:
  bool is_long(int64_t length) const { return layout_.restart_length > 0 && length > layout_.restart_length; }
  int64_t blocks_for(int64_t positions) const;
  // The first block that a token at this position sees through the window.
  int64_t window_start(int64_t position) const;
  void extend_prefixes(Sequence& sequence, int64_t positions);
  int64_t longest_hit(const Holdings& held, int64_t most_blocks) const;
  bool reserve_slots(Sequence& sequence, int64_t count);
  void release_state_writes(Holdings& held);
  void replace_slot(int64_t& slot, int64_t with);
  void cache_checkpoint(const Holdings& held, int64_t position);

  StateLayout layout_;
  BlockPool paged_;
  BlockPool windowed_;
  BlockPool recurrent_;
  BlockPool written_once_;
  // For sequences up to the restart length, and for longer ones, whose states differ.
  std::array<std::shared_ptr<Prefix>, 2> roots_{std::make_shared<Prefix>(), std::make_shared<Prefix>()};
};

}  // namespace tilefuse::generation
