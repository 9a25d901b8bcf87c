#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "tilefuse/generator.h"

namespace tilefuse::python {

// A generator for any number of threads and streams. Each sequence has a reader, for whom its progress is
// kept whoever made the step. This is not in Python, where Ctrl-C or a finalizer can cut in at any line.
class SharedGenerator {
 public:
  SharedGenerator(const Plan& plan, const GeneratorOptions& options) : generator_(plan, options) {}

  int64_t add(int64_t reader, Request request) {
    const auto turn = take_turn();
    const int64_t sequence = generator_.add(std::move(request));
    readers_[sequence] = reader;
    return sequence;
  }

  // Drops the sequence if it is the reader's, or by default all the reader's, with what has not been read.
  void cancel(int64_t reader, std::optional<int64_t> only) {
    const auto turn = take_turn();
    const auto is_meant = [&](int64_t sequence) { return sequence == only.value_or(sequence); };
    std::erase_if(readers_, [&](const auto& entry) {
      if (entry.second != reader || !is_meant(entry.first)) return false;
      generator_.cancel(entry.first);
      return true;
    });
    const auto found = unread_.find(reader);
    if (found == unread_.end()) return;
    std::erase_if(found->second, [&](const Progress& progress) { return is_meant(progress.sequence); });
    if (found->second.empty()) unread_.erase(found);
  }

  // Makes a step, unless the reader has something to read already.
  void advance(int64_t reader) {
    const auto turn = take_turn();
    if (unread_.contains(reader)) return;
    for (Progress& progress : generator_.step()) {
      std::vector<Progress>& unread = unread_[readers_.at(progress.sequence)];
      if (progress.finish) readers_.erase(progress.sequence);
      unread.push_back(std::move(progress));
    }
  }

  std::vector<Progress> read(int64_t reader) {
    const auto turn = take_turn();
    auto node = unread_.extract(reader);
    return node ? std::move(node.mapped()) : std::vector<Progress>();
  }

  bool is_idle(int64_t reader) {
    const auto turn = take_turn();
    return generator_.is_idle() && !unread_.contains(reader);
  }

  std::pair<int64_t, int64_t> limits() {
    const auto turn = take_turn();
    return {generator_.vocabulary_size(), generator_.context_length()};
  }

  GeneratorStatistics statistics() {
    const auto turn = take_turn();
    return generator_.statistics();
  }

 private:
  // Whoever is next holds the door. With one mutex, a thread that steps in a loop would keep the others out.
  std::unique_lock<std::mutex> take_turn() {
    const std::scoped_lock next(door_);
    return std::unique_lock(mutex_);
  }

  std::mutex door_;
  std::mutex mutex_;
  Generator generator_;
  std::map<int64_t, int64_t> readers_;               // Of the sequences that have not ended.
  std::map<int64_t, std::vector<Progress>> unread_;  // By reader, and never empty.
};

}  // namespace tilefuse::python
