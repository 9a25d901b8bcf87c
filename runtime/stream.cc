#include "runtime/stream.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <tuple>
#include <vector>

#include "support/error.h"
#include "support/forks.h"

namespace tilefuse::runtime {

struct Stream::Timeline {
  struct Entry {
    Task task;
    Task if_skipped;
  };
  // The tickets that one exception has spoiled.
  struct Failure {
    uint64_t first;
    uint64_t last;
    std::exception_ptr exception;
  };
  static constexpr size_t kUsualBacklog = 256;

  explicit Timeline(std::chrono::microseconds patience) : patience(patience) {
    waiting.reserve(kUsualBacklog);
    running.reserve(kUsualBacklog);
  }

  bool has_thread() const { return generation == fork_generation(); }
  void require_thread() const {
    if (!has_thread())
      fail(ErrorKind::kInvalidArgument, "a queue does not survive a fork; make another in this process");
  }

  std::unique_lock<std::mutex> wait_until(const auto& condition) {
    require_thread();
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock lock(mutex);
    changed.wait(lock, condition);
    return lock;
  }

  void change(const auto& action) {
    {
      const std::scoped_lock lock(mutex);
      action();
    }
    changed.notify_all();
  }

  void serve() {
    while (true) {
      {
        const auto lock = wait_until([&] { return enqueued > completed || is_closing; });
        if (waiting.empty()) return;
        running.swap(waiting);
      }
      for (Entry& entry : running) run(entry);
      running.clear();
    }
  }

  void run(Entry& entry) {
    const bool is_skipped = is_failing;
    std::exception_ptr thrown;
    try {
      if (Task& task = is_skipped ? entry.if_skipped : entry.task) task();
    } catch (...) {
      thrown = std::current_exception();
    }
    entry = {};  // What the task holds is let go before anyone learns that it has ended.
    change([&] {
      const uint64_t ticket = completed + 1;
      if (is_skipped) {
        failures.back().last = ticket;
      } else if (thrown) {
        failures.push_back({ticket, ticket, std::move(thrown)});
        is_failing = true;
      }
      completed = ticket;
    });
  }

  const uint32_t generation = fork_generation();
  const std::chrono::microseconds patience;
  std::vector<Entry> running;  // The thread's own.

  // All of these change under the mutex. The atomic ones are also polled without it.
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Entry> waiting;
  std::vector<Failure> failures;
  std::atomic<uint64_t> enqueued;
  std::atomic<uint64_t> completed;
  std::atomic<bool> is_failing;
  std::atomic<bool> is_closing;
};

bool Stream::Event::is_done() const { return timeline->completed >= ticket || !timeline->has_thread(); }

void Stream::Event::wait() const {
  const auto lock = timeline->wait_until([&] { return is_done(); });
  for (const auto& [first, last, exception] : timeline->failures) {
    if (first <= ticket && ticket <= last) std::rethrow_exception(exception);
  }
}

Stream::Stream(std::chrono::microseconds patience)
    : timeline_(std::make_shared<Timeline>(patience)),
      thread_(std::make_unique<std::jthread>([timeline = timeline_] { timeline->serve(); })) {}

Stream::~Stream() {
  if (timeline_->has_thread()) {
    timeline_->change([&] { timeline_->is_closing = true; });
  } else {
    std::ignore = thread_.release();  // It could never be joined. Its share keeps the timeline too.
  }
}

Stream::Event Stream::enqueue(Task task, Task if_skipped) {
  timeline_->require_thread();
  Event event{timeline_};
  timeline_->change([&] {
    timeline_->waiting.push_back({std::move(task), std::move(if_skipped)});
    event.ticket = ++timeline_->enqueued;
  });
  return event;
}

std::exception_ptr Stream::drain() {
  Timeline& timeline = *timeline_;
  const auto lock = timeline.wait_until([&] { return timeline.completed == timeline.enqueued; });
  if (!timeline.is_failing.exchange(false)) return nullptr;
  std::exception_ptr exception = timeline.failures.back().exception;
  if (timeline_.use_count() == 2) timeline.failures.clear();  // Only this and its thread: no event can ask.
  return exception;
}

void Stream::finish() {
  if (const std::exception_ptr exception = drain()) std::rethrow_exception(exception);
}

}  // namespace tilefuse::runtime
