#include "generation/scheduling/scheduler.h"

#include <algorithm>

#include "generation/scheduling/drafts.h"

namespace tilefuse::generation {

Sequence* Scheduler::find(int64_t number) {
  for (Sequences* sequences : {&running_, &waiting_}) {
    if (const auto found = sequences->find(number); found != sequences->end()) return &found->second;
  }
  return nullptr;
}

void Scheduler::remove(int64_t number) {
  waiting_.erase(number);
  if (auto node = running_.extract(number)) states_.release(node.mapped());
}

bool Scheduler::is_decoding(const Sequence& sequence) {
  return sequence.length > sequence.prompt_length && sequence.held.computed == sequence.length - 1;
}

// Adds the sequence to the batch, unless the pools have no room for even one token.
bool Scheduler::take_part(Sequence& sequence) {
  const Holdings& held = sequence.held;
  const bool decodes = is_decoding(sequence);
  sequence.tokens.resize(sequence.length);
  // A draft could stand only under a mask that has not been given yet.
  if (decodes && !sequence.is_guided)
    append_drafts(sequence.tokens, std::min({options_.speculate, sequence.final_length - sequence.length - 1,
                                             states_.room_for_drafts(sequence)}));
  const int64_t left = std::ssize(sequence.tokens) - held.computed;
  const int64_t count = states_.reserve(sequence, decodes ? left : std::min(left, prompt_room_));
  if (count == 0) return false;
  if (!decodes) prompt_room_ -= count;
  batch_.push_back(
      {.sequence = sequence.number,
       .first_position = held.computed,
       .tokens = std::span(sequence.tokens).subspan(held.computed, count),
       .logit_count = std::clamp<int64_t>(held.computed + count - sequence.first_logit, 0, count),
       .draft_count = decodes ? count - 1 : 0,
       .is_decoding = decodes,
       .is_long = held.is_long,
       .blocks = held.blocks,
       .window_blocks = held.window_blocks,
       .state_read = held.state,
       .state_writes = held.state_writes,
       .source = sequence.source.get(),
       .source_blocks = held.source_blocks});
  return true;
}

void Scheduler::preempt_latest() {
  auto node = running_.extract(std::prev(running_.end()));
  states_.release(node.mapped());
  waiting_.insert(std::move(node));
  ++preemptions_;
}

bool Scheduler::admit(Sequence& sequence) {
  states_.attach(sequence);
  // Waiting for one step is quicker than computing the same prefix beside another sequence.
  const auto is_ahead = [&](const BatchEntry& entry) {
    return states_.precedes(running_.at(entry.sequence), sequence);
  };
  if (!states_.can_hold(sequence) || std::ranges::any_of(batch_, is_ahead) || !take_part(sequence)) {
    states_.release(sequence);
    return false;
  }
  if (sequence.cached_tokens < 0) cached_tokens_ += sequence.cached_tokens = sequence.held.computed;
  return true;
}

std::span<BatchEntry> Scheduler::schedule() {
  batch_.clear();
  prompt_room_ = options_.prompt_chunk;
  const int64_t earlier_preemptions = preemptions_;
  for (auto next = running_.begin(); next != running_.end(); ++next) {
    Sequence& sequence = next->second;
    if (states_.is_outgrown(sequence)) {
      states_.release(sequence);
      states_.attach(sequence);
    }
    if (sequence.is_paused || (prompt_room_ == 0 && !is_decoding(sequence))) continue;
    while (!take_part(sequence)) {
      const bool is_latest = std::next(next) == running_.end();
      preempt_latest();
      if (is_latest) return batch_;
    }
  }
  if (preemptions_ > earlier_preemptions) return batch_;
  for (auto next = waiting_.begin();
       next != waiting_.end() && prompt_room_ > 0 && running() < options_.max_sequences;) {
    if (next->second.is_paused) {
      ++next;
    } else if (admit(next->second)) {
      running_.insert(waiting_.extract(next++));
    } else {
      break;  // Later ones must not pass it, or a long sequence might wait for ever.
    }
  }
  return batch_;
}

void Scheduler::advance(const BatchEntry& entry, std::span<const int64_t> picked) {
  Sequence& sequence = running_.at(entry.sequence);
  const int64_t computed =
      picked.empty() ? entry.end() - entry.draft_count : sequence.length + std::ssize(picked) - 1;
  sequence.tokens.resize(sequence.length);
  sequence.tokens.insert(sequence.tokens.end(), picked.begin(), picked.end());
  sequence.length = std::ssize(sequence.tokens);
  sequence.first_logit = std::max(sequence.first_logit, computed);
  sequence.is_paused = sequence.is_guided && !picked.empty();
  states_.commit(sequence, computed);
}

}  // namespace tilefuse::generation
