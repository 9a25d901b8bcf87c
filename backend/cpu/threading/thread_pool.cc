#include "backend/cpu/threading/thread_pool.h"

#include <hwy/cache_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "support/forks.h"
#include "support/memory.h"

namespace tilefuse::cpu {
namespace {

using Job = ThreadPool::Job;

// Whether the condition came true before spinning had cost about as much as waking a thread does.
bool spin_until(const auto& condition, const Job& idle, int64_t member) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPatience{100};
  constexpr int kSpinsBetweenClocks = 64;
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < kPatience;) {
    for (int spin = 0; spin < kSpinsBetweenClocks; ++spin) {
      if (condition()) return true;
      idle(member);
      hwy::Pause();
    }
  }
  return false;
}

// The job on offer, all in one cache line. Only the caller's thread opens and closes it.
class alignas(kAlignment) Mailbox {
 public:
  void open(int64_t members, const Job& job) {
    members_ = members;
    job_ = &job;
    state_.store(++jobs_ * kJob | kOpen, std::memory_order_release);
  }

  // Returns once every helper that joined has left.
  void close(const Job& idle) {
    if (state_.fetch_and(~kOpen, std::memory_order_acquire) % kOpen == 0) return;
    while (!spin_until([&] { return state_.load(std::memory_order_acquire) % kOpen == 0; }, idle, 0))
      std::this_thread::yield();
  }

  // Joins an open job, unless it is the one numbered `last`.
  bool try_join(uint64_t& last) {
    uint64_t state = state_.load(std::memory_order_relaxed);
    if ((state & kOpen) == 0 || state / kJob == last ||
        !state_.compare_exchange_weak(state, state + 1, std::memory_order_acquire))
      return false;
    last = state / kJob;
    return true;
  }
  void work(int64_t member) const {
    if (member < members_) (*job_)(member);
  }
  void leave() { state_.fetch_sub(1, std::memory_order_release); }

 private:
  // From the low bits up: the helpers at work, whether more may join, and the job's number.
  static constexpr uint64_t kOpen = 1 << 16;
  static constexpr uint64_t kJob = 2 * kOpen;

  std::atomic<uint64_t> state_ = 0;
  uint64_t jobs_ = 0;
  int64_t members_ = 0;
  const Job* job_ = nullptr;
};

}  // namespace

class ThreadPool::Helpers {
 public:
  Helpers(int threads, Job idle) : idle_(std::move(idle)), arena_(threads), is_summoned_(threads) {
    arena_.initialize();
  }

  void enter(const std::function<void()>& body) {
    arena_.execute([&] {
      is_dismissed_ = false;
      attempt(body);
      is_dismissed_ = true;
      tasks_.wait();
    });
    rethrow();
  }

  void run(int64_t members, const Job& job) {
    mailbox_.open(members, job);
    attempt([&] {
      for (int64_t member = 1; member < std::min(members, std::ssize(is_summoned_)); ++member) summon(member);
      job(0);
    });
    mailbox_.close(idle_);
    rethrow();
  }

 private:
  void summon(int64_t member) {
    if (is_summoned_[member].load(std::memory_order_acquire)) return;
    is_summoned_[member] = true;
    tasks_.run([this, member] { help(member); });
  }

  void help(int64_t member) {
    for (uint64_t last = 0;;) {
      bool has_joined = false;
      spin_until(
          [&] {
            has_joined = mailbox_.try_join(last);
            return has_joined || is_dismissed_.load(std::memory_order_relaxed);
          },
          idle_, member);
      if (!has_joined) break;
      attempt([&] { mailbox_.work(member); });
      mailbox_.leave();
    }
    is_summoned_[member] = false;
  }

  // Nothing may be unwound while another thread is at work on it.
  void attempt(const auto& body) {
    try {
      body();
    } catch (...) {
      const std::scoped_lock lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
  }
  void rethrow() {
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  Mailbox mailbox_;
  Job idle_;
  tbb::task_arena arena_;
  // The caller may itself be in a task of the host's, whose cancellation is not ours.
  tbb::task_group_context context_{tbb::task_group_context::isolated};
  tbb::task_group tasks_{context_};
  std::vector<std::atomic<bool>> is_summoned_;
  std::atomic<bool> is_dismissed_ = false;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

int available_threads() {
  const TbbCall call;
  return is_tbb_lost() ? 1 : tbb::info::default_concurrency();
}

// TBB would print a warning if asked for more threads than there are cores.
ThreadPool::ThreadPool(int threads, Job idle) {
  const TbbCall call;
  threads = std::min(threads, available_threads());
  if (threads > 1) helpers_ = std::make_unique<Helpers>(threads, std::move(idle));
}

ThreadPool::~ThreadPool() {
  const TbbCall call;
  if (is_tbb_lost()) std::ignore = helpers_.release();  // Closing their arena takes TBB's locks too.
  helpers_.reset();
}

void ThreadPool::enter(const std::function<void()>& body) {
  if (!helpers_ || !engage_tbb()) return body();
  helpers_->enter(body);
}

void ThreadPool::run(int64_t members, const Job& job) {
  if (!helpers_ || members <= 1 || is_tbb_lost()) return job(0);
  helpers_->run(members, job);
}

}  // namespace tilefuse::cpu
