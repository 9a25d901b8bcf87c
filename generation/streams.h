#pragma once

#include <map>
#include <memory>
#include <set>

#include "generation/engine.h"

namespace tilefuse::generation {

// Keeps each sequence's progress for the stream that added it, whichever stream made the step.
class Streams {
 public:
  explicit Streams(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}

  Engine& engine() const { return *engine_; }

  int64_t add(int64_t stream, Request request);
  // It does nothing to another stream's sequence.
  void cancel(int64_t stream, int64_t sequence);
  void cancel_all(int64_t stream);

  bool is_idle(int64_t stream) const { return !streams_.contains(stream); }
  void advance(int64_t stream);
  std::vector<Progress> read(int64_t stream);

 private:
  struct Stream {
    std::set<int64_t> sequences;  // That have not ended.
    std::vector<Progress> unread;
  };

  void forget_if_idle(int64_t stream);

  std::unique_ptr<Engine> engine_;
  std::map<int64_t, Stream> streams_;
  std::map<int64_t, int64_t> stream_of_;  // By sequence.
};

}  // namespace tilefuse::generation
