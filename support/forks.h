// A forked child has only the thread that forked. What the other threads held stays locked or half done.
#pragma once

#include <atomic>
#include <cstdint>

namespace tilefuse {

// 1 in the process that loaded the library, and one more in each child than in its parent.
uint32_t fork_generation();

// A mutex that a child does not wait for if one of its parent's threads held it.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

  // Whether a fork has left it without its holder, so that what it guards may be half changed.
  bool is_abandoned() const;
  // For its holder, once that is in order again.
  void mark_repaired() { was_taken_over_ = false; }

 private:
  std::atomic<uint32_t> holder_ = 0;  // The generation of that thread's process, or 0.
  std::atomic<bool> was_taken_over_ = false;
};

// TBB's workers do not survive a fork, and any thread in TBB may have held one of its locks. So a child keeps
// out of TBB if its parent had given it work, or was inside a TbbCall.

// Whether this process is such a child.
bool is_tbb_lost();

// Call before giving TBB work. If it returns false, do the work on this thread.
[[nodiscard]] bool engage_tbb();

// Marks a scope that calls TBB, but starts no worker.
class TbbCall {
 public:
  TbbCall();
  TbbCall(const TbbCall&) = delete;
  TbbCall& operator=(const TbbCall&) = delete;
  ~TbbCall();
};

}  // namespace tilefuse
