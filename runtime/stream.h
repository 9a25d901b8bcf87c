#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>

namespace tilefuse::runtime {

// Runs tasks in order on a thread of its own, which may block, as no TBB task may. Once a task has failed,
// the later ones are skipped and fail alike, until `drain` has reported it. So no waiter ever hangs.
// A forked child lacks the thread, so there every event is done, and whatever would enqueue or wait throws.
class Stream {
 public:
  struct Timeline;
  // One that captures at most three pointers allocates nothing.
  using Task = std::move_only_function<void()>;

  // The end of a task. It may outlive its stream.
  struct Event {
    std::shared_ptr<Timeline> timeline;
    uint64_t ticket = 0;

    bool is_done() const;
    // Throws what the task threw, or what made the stream skip it.
    void wait() const;
  };

  // Waiters poll for `patience` before they sleep, which spares them the tens of microseconds of waking up.
  explicit Stream(std::chrono::microseconds patience);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  // Runs what is left.
  ~Stream();

  // One thread at a time may call these. `if_skipped` runs in the task's place, and may not throw.
  Event enqueue(Task task, Task if_skipped = {});
  // Waits for all tasks, and gives the first failure since the last call, if there was one.
  std::exception_ptr drain();
  // The same, but throws it.
  void finish();

 private:
  std::shared_ptr<Timeline> timeline_;
  std::unique_ptr<std::jthread> thread_;
};

}  // namespace tilefuse::runtime
