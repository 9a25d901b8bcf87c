#include "backend/mpi/library.h"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <format>
#include <future>
#include <semaphore>
#include <thread>
#include <utility>

namespace tilefuse::mpi {
namespace {

using namespace std::chrono_literals;

// One thread makes all the blocking calls, since MPI must be ended by the thread that started it.
class BlockingThread {
 public:
  static BlockingThread& instance() {
    static BlockingThread& thread = *new BlockingThread;  // It may still be in a call when the process exits.
    return thread;
  }

  // The call before must have returned.
  std::future<void> start(std::function<void()> calls) {
    task_ = std::packaged_task<void()>(std::move(calls));
    std::future<void> result = task_.get_future();
    has_task_.release();
    return result;
  }

 private:
  BlockingThread() {
    std::thread([this] {
      for (;;) {
        has_task_.acquire();
        std::exchange(task_, {})();
      }
    }).detach();
  }

  std::packaged_task<void()> task_;
  std::binary_semaphore has_task_{0};
};

pid_t starter = 0;          // The process that has started MPI here. A child of it is no rank.
Seconds longest_timeout{};  // Of all its transports.

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

// Without MPI_Finalize, the launcher fails the whole job as soon as this process has exited.
void shut_down() {
  if (getpid() != starter) return;
  const std::scoped_lock lock(library().mutex);
  if (library().failure) {
    std::this_thread::sleep_for(100ms);  // For the others to print their messages.
  } else if (!is_finalized() && !call_blocking(longest_timeout, "ended", MPI_Finalize)) {
    std::fprintf(stderr, "tilefuse: %s\n", library().failure.value_or("").c_str());
  }
}

}  // namespace

Library& library() {
  static Library instance;
  return instance;
}

bool is_usable() { return !library().failure && !is_finalized(); }

std::string start_up(Seconds timeout) {
  if (!is_usable()) return library().failure.value_or("it has been finalized");
  longest_timeout = std::max(longest_timeout, timeout);
  int is_started = 0;
  MPI_Initialized(&is_started);
  if (!is_started) {
    const auto initialize = [] {
      int level = 0;
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
    };
    if (!call_blocking(timeout, "joined the job", initialize)) return library().failure.value_or("");
    MPI_Initialized(&is_started);
    if (!is_started) return "MPI_Init_thread failed";
    starter = getpid();
    std::atexit(shut_down);
  }
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level >= MPI_THREAD_SERIALIZED ? "" : "it must be initialized with at least MPI_THREAD_SERIALIZED";
}

bool call_blocking(Seconds timeout, const std::string& goal, std::function<void()> calls) {
  std::future<void> result = BlockingThread::instance().start(std::move(calls));
  if (result.wait_for(timeout) == std::future_status::timeout) {
    library().failure =
        std::format("some rank has stalled: not all had {} after {} s", goal, timeout.count());
    return false;
  }
  result.get();
  return true;
}

}  // namespace tilefuse::mpi
