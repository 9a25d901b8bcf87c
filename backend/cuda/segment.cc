#include "backend/cuda/segment.h"

#include <algorithm>

#include "runtime/trace.h"

namespace tilefuse::cuda {
namespace {

void enqueue(const Step* step) {
  for (const std::function<void()>& call : step->commands().calls) call();
}

}  // namespace

int64_t Segment::encode(bool all) {
  int64_t workspace_bytes = 0;
  for (Step* step : steps_) {
    if (all || step->is_stale()) {
      forget_graph();
      step->encode();
    }
    workspace_bytes = std::max(workspace_bytes, step->commands().workspace_bytes);
  }
  return workspace_bytes;
}

void Segment::forget_graph() {
  graph_.reset();
  has_run_ = false;
}

bool Segment::can_be_captured() const {
  return std::ranges::all_of(steps_, [&](const Step* step) {
    const Commands& commands = step->commands();
    return commands.can_be_captured && (commands.collective.empty() || context_.group.can_be_captured());
  });
}

// A launch blocks, with no timeout, once too many wait behind a collective that is stuck.
void Segment::launch(const Step* step) const {
  enqueue(step);
  if (!step->commands().collective.empty()) context_.group.finish(context_.compute);
}

void Segment::run(runtime::Trace* trace, size_t first_step) {
  const Stream& stream = context_.compute;
  for (const Step* step : steps_) step->begin();
  if (trace) {
    run_timed(*trace, first_step);
  } else {
    if (!graph_ && has_run_ && can_be_captured())
      graph_ = stream.capture([&] { std::ranges::for_each(steps_, enqueue); });
    if (graph_) {
      stream.replay(graph_);
    } else {
      for (const Step* step : steps_) launch(step);
    }
    context_.group.finish(stream);
  }
  has_run_ = true;
  context_.faults.throw_if_any();
  for (const Step* step : steps_) step->end();
  stream.finish();
}

void Segment::run_timed(runtime::Trace& trace, size_t first_step) const {
  using Clock = runtime::Trace::Clock;
  std::vector<Event> bounds;
  for (size_t i = 0; i <= steps_.size(); ++i) bounds.emplace_back(/*is_timed=*/true);
  context_.compute.record(bounds.front());
  for (size_t i = 0; i < steps_.size(); ++i) {
    launch(steps_[i]);
    context_.compute.record(bounds[i + 1]);
  }
  context_.group.finish(context_.compute);

  const Clock::time_point end = Clock::now();
  const auto time_of = [&](const Event& event) {
    return end - std::chrono::duration_cast<Clock::duration>(
                     std::chrono::duration<double>(bounds.back().seconds_since(event)));
  };
  for (size_t i = 0; i < steps_.size(); ++i)
    trace.add({runtime::Trace::kComputeQueue, first_step + i, runtime::Trace::kWholeStep, time_of(bounds[i]),
               time_of(bounds[i + 1])});
}

}  // namespace tilefuse::cuda
