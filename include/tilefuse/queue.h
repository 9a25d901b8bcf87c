#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "tilefuse/session.h"

namespace tilefuse {

/// The end of something that was put on a Queue. Any thread may use it, also once the queue is gone.
class Event {
 public:
  bool is_done() const;
  /// Throws what the work threw, or what made the queue skip it.
  void wait() const;

 private:
  friend class Queue;
  Event(std::shared_ptr<void> timeline, uint64_t ticket) : timeline_(std::move(timeline)), ticket_(ticket) {}

  std::shared_ptr<void> timeline_;
  uint64_t ticket_;
};

/// Does work in order, on a thread of its own. One thread at a time may put work on it.
///
/// After a failure it skips all later work, whose events fail alike, until `finish` has reported it. A run
/// that is skipped ends its other ranks too. Nothing else may use a run's session, capture, communicator or
/// tensors until its event is done.
///
/// A forked child lacks the thread. There the events are all done, and waiting or adding work throws.
class Queue {
 public:
  Queue();
  Queue(Queue&&) noexcept;
  Queue& operator=(Queue&&) noexcept;
  /// Waits for all the work.
  ~Queue();

  /// The queue keeps the session and the tensors alive.
  Event run(Session& session, std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// This allocates nothing, for a backlog of up to 256.
  Event replay(const Capture& capture);
  /// For work between two runs, such as refilling their inputs.
  Event call(std::function<void()> function);
  /// Holds back all later work until the event, of any queue, is done. Its failure becomes this queue's.
  void wait_for(const Event& event);

  /// Waits for all the work, and throws the first failure since the last call.
  void finish();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tilefuse
