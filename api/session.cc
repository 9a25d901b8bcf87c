#include "tilefuse/session.h"

#include "api/running.h"

namespace tilefuse {
namespace {

using runtime::Trace;

std::string name_of_track(int track) {
  if (track >= Trace::kFirstThread) return fmt::format("thread {}", track - Trace::kFirstThread);
  return track == Trace::kComputeQueue ? "compute queue" : "communication queue";
}

}  // namespace

api::Launch api::Launch::of(const Plan& plan, const SessionOptions& options) {
  runtime::QueueOptions queue{options.threads};
  if (const std::optional<Communicator>& communicator = options.communicator) {
    queue.communicator = communicator->impl_;
    if (communicator->size() > 1 && (plan.ranks() > 1 || !options.allow_different_plans))
      queue.plan_checksum = plan.impl_->checksum();
  }
  plan.impl_->prepare_to_run(queue);
  return {{plan.impl_, &plan.impl_->shards}, queue};
}

Session::Session(const Plan& plan, const SessionOptions& options)
    : impl_(std::make_shared<Impl>(api::Launch::of(plan, options),
                                   std::make_shared<runtime::RandomSeries>(options.seed))) {}

std::vector<Tensor> Session::run(std::span<const Tensor> inputs) { return impl_->run(inputs); }

void Session::run_allocating(std::span<const Tensor> inputs, const OutputAllocator& allocate) {
  impl_->run(inputs, allocate);
}

std::vector<Tensor> Session::allocate_outputs(std::span<const Tensor> inputs) {
  return impl_->allocate_outputs(inputs);
}

void Session::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  impl_->run(inputs, outputs);
}

std::vector<double> Session::profile(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const std::vector<Trace> traces = impl_->run_traced(inputs, outputs);
  std::vector<double> seconds(impl_->step_count());
  for (const Trace::Span& span : traces.front().spans()) {
    if (span.track == Trace::kComputeQueue && span.chunk == Trace::kWholeStep)
      seconds[span.step] += std::chrono::duration<double>(span.end - span.begin).count();
  }
  return seconds;
}

std::vector<TraceSpan> Session::trace(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  std::vector<TraceSpan> spans;
  int rank = impl_->first_rank();
  for (const Trace& trace : impl_->run_traced(inputs, outputs)) {
    for (const auto& [track, step, chunk, begin, end] : trace.spans()) {
      spans.push_back({rank, name_of_track(track), step,
                       chunk == Trace::kWholeStep ? std::nullopt : std::optional(chunk), begin, end});
    }
    ++rank;
  }
  return spans;
}

Capture Session::capture(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const {
  const auto captured = std::make_shared<Capture::Impl>(impl_->sibling());
  captured->runner->capture(inputs, outputs);
  return Capture(captured);
}

void Capture::replay() const { impl_->runner->replay(); }

}  // namespace tilefuse
