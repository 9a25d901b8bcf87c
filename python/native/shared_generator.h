#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

#include "support/forks.h"
#include "tilefuse/error.h"
#include "tilefuse/generator.h"

namespace tilefuse::python {

// A generator for any number of threads and streams. Each sequence has a reader, for whom its progress is
// kept whoever made the step. This is not in Python, where Ctrl-C or a finalizer can cut in at any line.
class SharedGenerator {
 public:
  SharedGenerator(const Plan& plan, const GeneratorOptions& options)
      : state_(std::make_unique<State>(Generator(plan, options))) {}
  SharedGenerator(const SharedGenerator&) = delete;
  SharedGenerator& operator=(const SharedGenerator&) = delete;
  ~SharedGenerator() {
    if (mutex_.is_abandoned()) std::ignore = state_.release();  // It may be in no state to be destroyed.
  }

  int64_t add(int64_t reader, Request request) {
    const auto turn = take_turn();
    const int64_t sequence = state_->generator.add(std::move(request));
    state_->readers[sequence] = reader;
    return sequence;
  }

  // Drops the sequence if it is the reader's, or by default all the reader's, with what has not been read.
  void cancel(int64_t reader, std::optional<int64_t> only) {
    if (mutex_.is_abandoned()) return;  // A child drops the streams of its parent's threads.
    const auto turn = take_turn();
    const auto is_meant = [&](int64_t sequence) { return sequence == only.value_or(sequence); };
    std::erase_if(state_->readers, [&](const auto& entry) {
      if (entry.second != reader || !is_meant(entry.first)) return false;
      state_->generator.cancel(entry.first);
      return true;
    });
    const auto found = state_->unread.find(reader);
    if (found == state_->unread.end()) return;
    std::erase_if(found->second, [&](const Progress& progress) { return is_meant(progress.sequence); });
    if (found->second.empty()) state_->unread.erase(found);
  }

  // Makes a step, unless the reader has something to read already.
  void advance(int64_t reader) {
    const auto turn = take_turn();
    if (state_->unread.contains(reader)) return;
    for (Progress& progress : state_->generator.step()) {
      std::vector<Progress>& unread = state_->unread[state_->readers.at(progress.sequence)];
      if (progress.finish) state_->readers.erase(progress.sequence);
      unread.push_back(std::move(progress));
    }
  }

  std::vector<Progress> read(int64_t reader) {
    const auto turn = take_turn();
    auto node = state_->unread.extract(reader);
    return node ? std::move(node.mapped()) : std::vector<Progress>();
  }

  bool is_idle(int64_t reader) {
    const auto turn = take_turn();
    return state_->generator.is_idle() && !state_->unread.contains(reader);
  }

  std::pair<int64_t, int64_t> limits() {
    const auto turn = take_turn();
    return {state_->generator.vocabulary_size(), state_->generator.context_length()};
  }

  GeneratorStatistics statistics() {
    const auto turn = take_turn();
    return state_->generator.statistics();
  }

 private:
  struct State {
    Generator generator;
    std::map<int64_t, int64_t> readers = {};               // Of the sequences that have not ended.
    std::map<int64_t, std::vector<Progress>> unread = {};  // By reader, and never empty.
  };

  // A thread holds `next_in_line_` while it waits for `mutex_`. Without that, one that steps in a loop would
  // take `mutex_` again at once, and starve the others.
  std::unique_lock<ForkSafeMutex> take_turn() {
    const std::scoped_lock next(next_in_line_);
    std::unique_lock lock(mutex_);
    if (mutex_.is_abandoned()) {
      throw Error(
          ErrorKind::kInvalidArgument,
          "another thread was using the generator when the process forked; make another in this process");
    }
    return lock;
  }

  ForkSafeMutex next_in_line_;
  ForkSafeMutex mutex_;
  std::unique_ptr<State> state_;
};

}  // namespace tilefuse::python
