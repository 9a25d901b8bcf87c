// What the scheduler asks a runner to compute.
#pragma once

#include <cstdint>
#include <span>

namespace tilefuse::generation {

struct Source;  // What an encoder has made of a request.

inline constexpr int64_t kNoBlock = -1;

// One sequence's part in a step.
struct BatchEntry {
  int64_t sequence;
  int64_t first_position;
  std::span<const int64_t> tokens;
  int64_t logit_count;       // For the last of the tokens.
  int64_t draft_count = 0;   // The last of them, too.
  bool is_decoding = false;  // If not, it is a chunk of a prompt, or is computed again.
  bool is_long = false;      // Whether the sequence is past the model's restart length.

  std::span<const int64_t> blocks = {};
  std::span<const int64_t> window_blocks = {};  // Those before the window are kNoBlock.
  // The slot with the recurrent state before the first token, or kNoBlock at the start of a sequence. It is
  // never written, so the entry can be run again.
  int64_t state_read = kNoBlock;
  std::span<const int64_t> state_writes = {};  // For each token, a slot for the state after it, or kNoBlock.
  const Source* source = nullptr;
  std::span<const int64_t> source_blocks = {};  // They are written by the entry at position 0.
  // If not 0, only this many of the largest logits in each of its rows matter.
  int64_t likeliest = 0;

  int64_t end() const { return first_position + std::ssize(tokens); }

  void drop_drafts() {
    tokens = tokens.first(tokens.size() - draft_count);
    if (!state_writes.empty()) state_writes = state_writes.first(tokens.size());
    logit_count -= draft_count;
    draft_count = 0;
  }
};

using Batch = std::span<const BatchEntry>;

}  // namespace tilefuse::generation
