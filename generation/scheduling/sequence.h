#pragma once

#include <array>
#include <memory>
#include <vector>

#include "generation/batch.h"
#include "generation/scheduling/prefix.h"

namespace tilefuse::generation {

// What a running sequence holds of the pools. Only the state manager changes it.
struct Holdings {
  int64_t computed = 0;  // The positions that the states cover.
  bool is_long = false;
  std::vector<int64_t> blocks;
  std::vector<int64_t> window_blocks;
  int64_t window_start = 0;  // The first of those that is not yet freed.
  std::vector<int64_t> source_blocks;

  // Slots of recurrent state: after the computed positions, after the last whole block of them, and for the
  // tokens of the coming step.
  int64_t state = kNoBlock;
  int64_t snapshot = kNoBlock;
  int64_t snapshot_position = 0;
  std::vector<int64_t> state_writes;

  std::vector<std::shared_ptr<Prefix>> prefixes;  // Prefix i ends with block i. Empty if nothing is reused.
  std::array<int64_t, 2> checkpoints{};  // Positions from which others will most likely want to go on.
};

struct Sequence {
  int64_t number;
  std::vector<int64_t> tokens;  // During a step, drafts follow the first `length`.
  int64_t length;
  int64_t final_length;
  // The first position whose logits are still wanted: the last, unless the prompt is being scored.
  int64_t first_logit;
  bool is_guided = false;
  bool is_paused = false;  // Until it gets a mask.
  std::shared_ptr<const Source> source = nullptr;
  int64_t source_length = 0;

  int64_t prompt_length = length;
  int64_t cached_tokens = -1;  // Of its prompt, once it has started.
  Holdings held = {};
};

}  // namespace tilefuse::generation
