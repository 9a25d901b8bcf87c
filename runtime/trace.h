#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <vector>

namespace tilefuse::runtime {

// What one rank's queues and threads did during a run. Any thread may record.
class Trace {
 public:
  using Clock = std::chrono::steady_clock;
  // Thread n has the track kFirstThread + n.
  enum Track { kComputeQueue, kCommunicationQueue, kFirstThread };
  static constexpr int64_t kWholeStep = -1;

  struct Span {
    int track;
    size_t step;  // Among those that are not views, with a control op's bodies after it.
    int64_t chunk;
    Clock::time_point begin;
    Clock::time_point end;
  };

  void add(const Span& span) {
    const std::scoped_lock lock(mutex_);
    spans_.push_back(span);
  }
  const std::vector<Span>& spans() const { return spans_; }

 private:
  std::mutex mutex_;
  std::vector<Span> spans_;
};

// Times parts of one step, if there is a trace.
struct Tracer {
  Trace* trace = nullptr;
  size_t step = 0;
  int64_t chunk = Trace::kWholeStep;

  Tracer for_chunk(int64_t index) const { return {trace, step, index}; }

  void record(int track, const auto& body) const {
    if (!trace) return body();
    const Trace::Clock::time_point begin = Trace::Clock::now();
    body();
    trace->add({track, step, chunk, begin, Trace::Clock::now()});
  }
};

}  // namespace tilefuse::runtime
