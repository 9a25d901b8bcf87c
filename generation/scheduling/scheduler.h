#pragma once

#include <map>

#include "generation/scheduling/state_manager.h"

namespace tilefuse::generation {

struct SchedulerOptions {
  int64_t max_sequences;
  int64_t prompt_chunk;
  int64_t speculate;
};

// Decides which sequences take part in each step, and with which tokens. It knows no model.
//
// Sequences are served in order of arrival, and take blocks as they grow. When a pool is full, the latest is
// preempted: it gives up its blocks, and is computed again later. The earliest thus always makes progress.
class Scheduler {
 public:
  Scheduler(const StateLayout& layout, const SchedulerOptions& options)
      : states_(layout), options_(options) {}

  // The pools must be able to hold it when it is alone.
  void add(Sequence sequence) { waiting_.emplace(sequence.number, std::move(sequence)); }
  // It does nothing for a number that it does not know.
  void remove(int64_t number);
  // Null for such a number.
  Sequence* find(int64_t number);

  // The next step. It is empty only if every sequence that could run is paused. The entries stay valid until
  // their sequences change.
  std::span<BatchEntry> schedule();
  // After the step: the entry's positions are computed, and these tokens were picked from its logits. All but
  // the last of them equal its drafts.
  void advance(const BatchEntry& entry, std::span<const int64_t> picked);

  int64_t running() const { return std::ssize(running_); }
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t preemptions() const { return preemptions_; }
  int64_t cached_tokens() const { return cached_tokens_; }
  const StateManager& states() const { return states_; }

 private:
  using Sequences = std::map<int64_t, Sequence>;  // By number, which is their order of arrival.

  static bool is_decoding(const Sequence& sequence);
  bool take_part(Sequence& sequence);
  void preempt_latest();
  bool admit(Sequence& sequence);

  StateManager states_;
  SchedulerOptions options_;
  Sequences waiting_;
  Sequences running_;
  std::vector<BatchEntry> batch_;
  int64_t prompt_room_ = 0;  // That is left in the batch.
  int64_t preemptions_ = 0;
  int64_t cached_tokens_ = 0;
};

}  // namespace tilefuse::generation
