#include "support/forks.h"

#include <pthread.h>

namespace tilefuse {
namespace {

std::atomic<bool> has_tbb_had_work = false;
std::atomic<int> tbb_calls = 0;

// Written only while a child has its one thread.
uint32_t generation = 1;
bool is_lost = false;

void note_fork() {
  ++generation;
  is_lost |= has_tbb_had_work || tbb_calls > 0;
}

// On loading, since a fork could interrupt a later registration.
[[gnu::constructor]] void watch_forks() { pthread_atfork(nullptr, nullptr, note_fork); }

}  // namespace

uint32_t fork_generation() { return generation; }

void ForkSafeMutex::lock() {
  uint32_t previous = 0;
  while ((previous = holder_.exchange(generation)) == generation) holder_.wait(generation);
  if (previous != 0) was_taken_over_ = true;
}

void ForkSafeMutex::unlock() {
  holder_ = 0;
  holder_.notify_one();
}

bool ForkSafeMutex::is_abandoned() const {
  const uint32_t holder = holder_;
  return was_taken_over_ || (holder != 0 && holder != generation);
}

bool is_tbb_lost() { return is_lost; }

bool engage_tbb() {
  if (!has_tbb_had_work) has_tbb_had_work = true;
  return !is_lost;
}

TbbCall::TbbCall() { ++tbb_calls; }
TbbCall::~TbbCall() { --tbb_calls; }

}  // namespace tilefuse
