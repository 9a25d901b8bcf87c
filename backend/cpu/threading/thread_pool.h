#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace tilefuse::cpu {

// The cores that this process may use, or 1 in a forked child that cannot use TBB.
int available_threads();

// The caller's thread and some helpers, which are TBB tasks in an arena of their own. A decoder's steps last
// about as long as starting a task does, so a helper stays from one job to the next, unless it is left idle.
class ThreadPool {
 public:
  using Job = std::function<void(int64_t member)>;

  // A member calls `idle` again and again while it spins, so that must be brief.
  ThreadPool(int threads, Job idle);
  ~ThreadPool();

  // Calls `body`, inside which jobs may be run. No helper outlasts it.
  void enter(const std::function<void()>& body);
  // Calls `job(0)` on this thread, and `job(member)` on each helper below `members` that joins before
  // `job(0)` returns. TBB may start a helper late or never, so member 0 must be able to do all of the work.
  // Rethrows a failure.
  void run(int64_t members, const Job& job);

 private:
  class Helpers;

  std::unique_ptr<Helpers> helpers_;  // Null if the caller is alone.
};

}  // namespace tilefuse::cpu
